import sys
from pathlib import Path

import pandas as pd
import pytest

from qlib_film.experiments.run_store import RunStore
from qlib_film.market.returns import read_forward_returns
from qlib_film.production.monitor import monitor
from qlib_film.production.predict import predict
from qlib_film.production.prediction_log import LoggedPrediction, PredictionLog, PredictionMetadata
from qlib_film.production.promote import promote_run
from tests.production.helpers import change_field, run_cli, truncate_field

LOG = PredictionLog(Path("predictions/live"))


def log_scores(run, scores, sampling=1):
    for date, day_scores in scores.groupby("datetime"):
        metadata = PredictionMetadata(f"{date:%F}", run.recorder.id, 1, "2020-03-31", (0, 5), sampling, {})
        LOG.append_prediction(LoggedPrediction(metadata, day_scores.droplevel("datetime")))


def get_statuses(result):
    return {check.name: check.status for check in result.checks}


def test_logging_the_backtests_scores_reproduces_its_figures(project, capsys):
    run = project.daily
    promote_run("daily")
    log_scores(run, run.scores[:"2020-12-30"])
    result = monitor(date="2020-12-31")
    assert set(get_statuses(result).values()) == {"ok"} and len(result.checks) == 7

    pairs = pd.DataFrame({"score": run.scores, "label": run.returns}).dropna()
    rank_ic = pairs.groupby("datetime").apply(lambda day: day["score"].corr(day["label"], "spearman"))
    assert result.rank_ic["value"].to_dict() == pytest.approx(rank_ic.to_dict(), abs=1e-6)
    excess = run.account["return"] - run.account["cost"] - run.account["bench"]
    assert result.excess_return["value"].to_dict() == pytest.approx(excess.to_dict(), abs=1e-9)


def test_the_paper_portfolio_trades_the_first_prediction_and_then_signal_days_only(project, monkeypatch):
    promote_run("monthly")
    log_scores(project.monthly, project.daily.scores["2020-10-20":"2020-12-10"], "month_end")
    signal_dates, original = [], sys.modules[monitor.__module__].run_backtest

    def record_signal_dates(scores, *arguments, **options):
        signal_dates.extend(scores.index.unique("datetime").strftime("%F"))
        return original(scores, *arguments, **options)

    monkeypatch.setattr(f"{monitor.__module__}.run_backtest", record_signal_dates)
    result = monitor(date="2020-12-04")
    assert signal_dates == ["2020-10-20", "2020-10-30", "2020-11-30"]
    # Nothing after the date is used: the last known five-day return starts on 2020-11-27.
    assert [f"{table.index[-1]:%F}" for table in (result.rank_ic, result.excess_return)] == ["2020-11-27", "2020-12-04"]


def test_a_model_that_has_stopped_working_sets_the_exit_status(project, reader):
    promote_run("daily")
    index = project.daily.scores["2020-11-01":"2020-12-15"].index
    log_scores(project.daily, -read_forward_returns(reader, index, [5])[5].dropna())
    assert run_cli("monitor", "--date", "2020-12-15", "--out", "pages") == 3
    assert "Alerts: Rank IC, Paper excess</h2>" in Path("pages/monitor.html").read_text(encoding="utf-8")


def test_the_first_day_logs_a_prediction_and_reports_stale_data_and_age(project):
    promote_run("daily")
    predict(date="2020-12-30")
    assert not LOG.has_prediction("2020-12-30")
    assert run_cli("monitor", "--date", "2020-12-31", "--max-age", 275) == 0
    assert LOG.read_predictions("2021")[0].scores.to_dict() == pytest.approx(
        project.daily.scores["2020-12-31"].to_dict()
    )
    result = monitor(max_age=274)
    assert [check.name for check in result.alerts] == ["Data", "Model age"]
    assert get_statuses(result)["Rank IC"] == "pending"
    assert [check.name for check in monitor(date="2020-12-30").alerts] == ["Prediction"]


def test_missing_and_rescaled_inputs_are_alerts(project, data_copy):
    promote_run("daily")
    truncate_field(data_copy, "roe_avg", day_count=1, pattern="sz*")
    change_field(data_copy, "turn", 1, lambda values: values / 100)
    change_field(data_copy, "change", 1, lambda values: 0.1)
    (alert,) = monitor(date="2020-12-31", data=data_copy).alerts
    assert alert.name == "Prediction" and "$roe_avg" in alert.detail

    predict(data=data_copy, allow_incomplete=True)
    alerts = {check.name: check.detail for check in monitor(date="2020-12-31", data=data_copy).alerts}
    assert list(alerts) == ["Input coverage", "Input drift"]
    assert "$roe_avg" in alerts["Input coverage"] and "$turn" in alerts["Input drift"]
    assert "$change" not in alerts["Input drift"]


def test_a_run_of_an_earlier_release_is_compared_with_a_new_backtest(release_project):
    promote_run("blend")
    run = RunStore("mlflow.db").find(["blend"])[0]
    log_scores(run, run.scores, "month_end")
    result = monitor(date="2020-12-31")
    assert result.excess_return["value"].to_dict() == pytest.approx(result.backtest_excess_return.to_dict())
    assert result.backtest_excess_return.iloc[0] != pytest.approx(
        -run.account["cost"].iloc[0] - run.account["bench"].iloc[0]
    )
