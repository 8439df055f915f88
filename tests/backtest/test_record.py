import pandas as pd
import pytest
from qlib.workflow import R

from qlib_film.backtest.result import BACKTEST_KIND, BACKTEST_TAG
from qlib_film.errors import InputError
from qlib_film.evaluation import PortAnaRecord
from tests.backtest.support import TOP_RANK, find_day, make_config, make_random_scores
from tests.helpers import SEGMENTS, make_film_dataset


def test_record_saves_qlib_artifacts_and_execution_figures(reader, capsys):
    scores = make_random_scores(reader, [find_day(reader, "2020-11-30")]).to_frame("score")
    with R.start():
        recorder = R.get_recorder()
        recorder.save_objects(**dict.fromkeys(["pred.pkl", "label.pkl"], scores))
        record = PortAnaRecord(recorder, make_config(account=1e7))
        report = record.generate()["report_normal_1day.pkl"]
    record.check(include_self=True)
    metrics, net_excess = recorder.list_metrics(), report["return"] - report["cost"] - report["bench"]
    assert metrics["1day.excess_return_with_cost.annualized_return"] == pytest.approx(net_excess.mean() * 238)
    assert 0.5 < metrics["1day.fill_rate"] <= 1 and 0.5 < metrics["1day.ffr"] < 1.001
    assert recorder.list_tags()[BACKTEST_TAG] == BACKTEST_KIND
    weights, execution = record.load("weights.pkl"), record.load("execution.pkl")
    assert (weights.sum(axis=1) + execution["cash_share"]).to_list() == pytest.approx([1] * len(report), abs=1e-6)
    trades = pd.read_csv(recorder.download_artifact("portfolio_analysis/trades.csv"), parse_dates=["date"])
    assert trades["cost"].sum() == pytest.approx(execution["cost"].sum())
    assert "Fill rate" in capsys.readouterr().err


@pytest.mark.parametrize("handler_options", [{}, {"sampling": "month_end"}, {"sampling": 10}])
def test_weekly_rebalance_on_sparser_signals_is_rejected_before_training(reader, handler_options):
    handler = {"class": "FilmHandler", "module_path": "qlib_film.handlers", "kwargs": handler_options}
    for dataset in ({"kwargs": {"handler": handler, "segments": SEGMENTS}}, make_film_dataset(**handler_options)):
        PortAnaRecord.preflight({"dataset": dataset}, make_config(TOP_RANK, {"rebalance": "monthly"}))
        with pytest.raises(InputError, match="rebalance='weekly' needs a signal in every period"):
            PortAnaRecord.preflight({"dataset": dataset}, make_config(TOP_RANK, {"rebalance": "weekly"}))
