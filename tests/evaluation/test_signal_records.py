import numpy as np
import pandas as pd
import pytest
from qlib.data import D
from qlib.workflow.record_temp import SignalRecord

from qlib_film.evaluation import RankingRecord, SigAnaRecord
from qlib_film.tracking.score_cache import cache_test_scores
from tests.helpers import make_film_dataset
from tests.memory_recorder import MemoryRecorder

SEGMENTS = {"valid": ("2019-01-01", "2019-06-30"), "test": ("2019-07-01", "2020-06-30")}


class CodeOrderModel:
    """Scores never change, so neither do the quintiles. Like some of Qlib's models, it takes no segment."""

    def __init__(self):
        self.first_days = []

    def predict(self, dataset):
        index = dataset.prepare("test", "label").index
        self.first_days.append(f"{index[0][0]:%Y-%m}")
        return pd.Series([float(code[2:]) for _, code in index], index)


class SeededModel:
    valid_rank_ic, call_count = 0.25, 0

    @cache_test_scores
    def predict_seeds(self, dataset, segment="test"):
        self.call_count += 1
        labels = dataset.prepare(segment, "label").iloc[:, 0]
        return pd.DataFrame({1: 2 * labels, 2: -labels})

    def predict(self, dataset, segment="test"):
        return self.predict_seeds(dataset, segment).mean(axis=1)


def record_model(model, regimes=(), **handler_options):
    recorder, dataset = MemoryRecorder(), make_film_dataset(SEGMENTS, window=1, features=["ret1"], **handler_options)
    SignalRecord(model, dataset, recorder).generate()
    SigAnaRecord(recorder, dataset=dataset).generate()
    RankingRecord(recorder, model, dataset, regimes=dict(regimes)).generate()
    return recorder


def test_one_long_short_return_is_printed_and_it_pays_costs_on_turnover(reader, capsys):
    recorder = record_model(CodeOrderModel(), sampling="week_end", horizon=5)
    output, metrics = "".join(capsys.readouterr()), recorder.metrics
    net, paper = (recorder.artifacts[f"ranking/{name}.pkl"] for name in ("net_long_short", "long_short"))
    assert len(net) == len(recorder.artifacts["pred.pkl"].index.unique("datetime"))
    assert (net - paper).iloc[0] == pytest.approx(0) and (net - paper).median() == pytest.approx(0.006)
    assert metrics["Net Long-Short Ann Return"] == pytest.approx((1 + net).prod() ** (52 / len(net)) - 1)
    assert f"{metrics['Net Long-Short Ann Return']:.1%}" in output and output.count("Ann Return") == 1
    assert "np.float" not in output and {"Long-Short Ann Return", "Paper Long-Short Ann Return"} <= metrics.keys()


@pytest.mark.parametrize(
    ("sampling", "horizon", "stride", "periods_per_year", "qlib_scale"),
    [
        ("month_end", 20, 1, 12, 12),
        ("month_end", 21, 1, 12, 12),
        ("week_end", 10, 2, 26, 23.8),
        (1, 20, 20, 11.9, 11.9),
    ],
)
def test_overlapping_labels_are_skipped_and_a_year_has_238_days(
    reader, sampling, horizon, stride, periods_per_year, qlib_scale
):
    dataset = make_film_dataset(SEGMENTS, window=1, features=["ret1"], sampling=sampling, horizon=horizon)
    record = RankingRecord(MemoryRecorder(), dataset=dataset)
    assert (record.stride, record.periods_per_year) == pytest.approx((stride, periods_per_year))
    assert SigAnaRecord(MemoryRecorder(), dataset=dataset).ann_scaler == pytest.approx(qlib_scale)


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_rows_for_regimes_and_next_day_entry_of_overlapping_signals(reader):
    recorder = record_model(SeededModel(), {"spring": ("2020-03-01", "2020-04-30")}, sampling="week_end", horizon=10)
    table, days = recorder.artifacts["ranking/summary.pkl"], recorder.artifacts["pred.pkl"].index.unique("datetime")
    assert recorder.artifacts["ranking/net_long_short.pkl"].index.to_list() == days[::2].to_list()
    assert table.loc["regime.spring", "Days"] == days.month.isin([3, 4]).sum()
    assert table.loc["ensemble", "Rank IC"] == pytest.approx(1) and 0.7 < table.loc["next_day", "Rank IC"] < 0.97


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_the_test_segment_is_scored_once(reader):
    plain, seeded = CodeOrderModel(), SeededModel()
    facts = record_model(plain).artifacts["ranking/facts.pkl"]
    assert plain.first_days == ["2019-07", "2019-01"]
    assert np.isfinite([facts["Valid Rank IC"], facts["Scoring ms per Day"]]).all()
    metrics = record_model(seeded).metrics
    assert seeded.call_count == 1 and metrics["Valid Rank IC"] == 0.25
    assert [metrics["seed1.Rank IC"], metrics["seed2.Rank IC"]] == pytest.approx([1, -1])


@pytest.mark.filterwarnings("ignore")
def test_five_day_rank_ic_equals_that_of_qlib_s_expression(reader):
    recorder = record_model(SeededModel())
    scores = recorder.artifacts["pred.pkl"]["score"]
    close = D.features(list(scores.index.unique("instrument")), ["$close"], "2019-07-01")["$close"]
    close = close.unstack("instrument").ffill()
    returns = (close.shift(-6) / close.shift(-1)).stack().reindex(scores.index)
    daily = scores.groupby("datetime").apply(lambda day: day.corr(returns[day.index], method="spearman"))
    assert recorder.metrics["Five-Day Rank IC"] == pytest.approx(daily.mean(), abs=1e-4)
    assert recorder.metrics["Five-Day Rank ICIR"] == pytest.approx(daily.mean() / daily.std(), rel=1e-3)
