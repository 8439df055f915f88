from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from qlib.contrib.data.handler import Alpha158, Alpha360
from qlib.contrib.model.gbdt import LGBModel
from qlib.data.dataset import DatasetH, TSDatasetH
from qlib.workflow import R

from qlib_film.data.convert import convert
from qlib_film.errors import InputError
from qlib_film.models import RSAPDFM, FusionRanker
from qlib_film.stats.metrics import compute_daily_ic
from tests.helpers import ROOT, SHORT_SEGMENTS, activate_directory, make_film_dataset, make_qlib_handler

QUICK = {"hidden": 8, "n_epochs": 1, "seeds": [1]}


@pytest.mark.parametrize("fusion", ["concat", "gmu", "film", "none"])
def test_each_fusion_recovers_the_planted_interaction_and_the_control_does_not(reader, fusion):
    # Past returns are left out, since they show the planted drift without any fundamental.
    dataset = make_film_dataset(window=4, features=["turn20", "hl_range"], sampling=5)
    # With nothing to learn, the control can collapse to a constant at the higher rate, and would then show nothing.
    lr = 0.002 if fusion == "none" else 0.01
    model = FusionRanker(encoder="lstm", fusion=fusion, hidden=16, dropout=0.1, lr=lr, n_epochs=4, seeds=[1])
    scores, features = model.fit(dataset).predict(dataset), dataset.prepare("test")
    correlation = scores.corr(features["turn20"] * features["np_margin"])
    rank_ic = compute_daily_ic(scores, features["label"])["Rank IC"].mean()
    assert (abs(correlation) < 0.2 and rank_ic < 0.1) if fusion == "none" else (correlation > 0.7 and rank_ic > 0.3)


def test_qlib_alpha360_gives_the_right_windows(reader):
    dataset = DatasetH(make_qlib_handler(Alpha360, stocks=12), SHORT_SEGMENTS)
    frame = dataset.prepare("test", "feature")
    for model in (FusionRanker(**QUICK, fusion="none"), FusionRanker(**QUICK, context=["VOLUME1"]), RSAPDFM(**QUICK)):
        assert model.fit(dataset).predict(dataset).index.equals(frame.index)
    windows = model.load_samples(dataset, "test")[0].gather_windows(slice(None))
    np.testing.assert_array_equal(windows.transpose(1, 2).flatten(1), frame)
    with pytest.raises(InputError, match="have none"):
        FusionRanker(**QUICK).fit(dataset)


def test_qlib_alpha158_needs_its_time_series_dataset(reader):
    """Alpha158's default processors leave NaN and very large values in the features."""
    handler = make_qlib_handler(Alpha158, stocks=12, infer_processors=[])
    with pytest.raises(InputError, match="use TSDatasetH"):
        FusionRanker(**QUICK, fusion="none").fit(DatasetH(handler, SHORT_SEGMENTS))
    dataset = TSDatasetH(handler=handler, segments=SHORT_SEGMENTS, step_len=5)
    model = FusionRanker(**QUICK, context=["KMID"]).fit(dataset)
    samples, index = model.load_samples(dataset, "test")
    sampler = dataset.prepare("test", "feature")
    day, code = index[20]
    np.testing.assert_allclose(samples.gather_windows(slice(20, 21))[0], np.nan_to_num(sampler[str(day), code])[:, 1:])
    assert np.isfinite(model.predict(dataset)).all()


def test_qlib_lightgbm_trains_on_our_dataset(reader):
    dataset, model = make_film_dataset(), LGBModel(num_boost_round=40, num_threads=1)
    with R.start():
        model.fit(dataset)
    assert compute_daily_ic(model.predict(dataset), dataset.prepare("test")["label"])["Rank IC"].mean() > 0.25


def test_nan_and_constant_columns_stay_finite_and_no_reports_is_refused(market):
    blank = replace(market, bars=market.bars.with_columns(turn=1.0, peTTM=pl.when(pl.col("close") > 20).then("peTTM")))
    replace(blank, profit=market.profit.filter(pl.col("pubDate").dt.year() > 2018)).write(Path("files"))
    convert("files", "qlib")
    activate_directory("qlib")
    with pytest.raises(InputError, match="no quarterly report"):
        FusionRanker(**QUICK).fit(make_film_dataset(window=5))
    dataset = make_film_dataset(window=5, fundamentals=["pe_ttm"])
    model = FusionRanker(**QUICK).fit(dataset)
    assert np.isfinite(model.history["loss"]).all() and np.isfinite(model.predict(dataset)).all()


def test_the_custom_encoder_in_the_docs_trains_reproducibly(reader, monkeypatch):
    manual = (ROOT / "docs/models.md").read_text()
    Path("my_parts.py").write_text(manual.split("```python\n# my_parts.py\n")[1].split("```")[0])
    monkeypatch.syspath_prepend(".")
    dataset = make_film_dataset(window=5)
    first, second = (FusionRanker(**QUICK, encoder="my_parts.MeanEncoder").fit(dataset).predict(dataset) for _ in "ab")
    assert first.equals(second) and first.std() > 0
