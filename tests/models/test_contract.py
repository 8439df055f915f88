"""The contract of every neural model."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from qlib_film.data.convert import convert
from qlib_film.errors import InputError
from qlib_film.expressions import get_library
from qlib_film.models import RSAPDFM, FactorVAE, FusionRanker
from qlib_film.training.batches import shuffle_within_days
from tests.helpers import SEGMENTS, activate_directory, change_future, make_alpha360_dataset, make_film_dataset
from tests.model_cases import MODELS

QUICK = {"hidden": 8, "n_epochs": 1, "seeds": [1, 2], "precision": "fp32", "device": "cpu"}


@pytest.mark.parametrize("name", MODELS)
def test_contract(reader, name):
    cls, options = MODELS[name]
    dataset = make_film_dataset(window=10, start_time="2016-01-01")
    with pytest.raises(InputError, match="not fitted"):
        cls(**QUICK, **options).predict(dataset)
    model = cls(**QUICK, **options).fit(dataset)
    scores = model.predict(dataset)
    assert scores.index.equals(dataset.prepare("test").index) and np.isfinite(scores).all() and scores.std() > 0
    assert scores.equals(cls(**QUICK, **options).fit(dataset).predict(dataset))
    assert scores.equals(pickle.loads(pickle.dumps(model)).predict(dataset))

    samples, _ = model.load_samples(dataset, "test")
    order = shuffle_within_days(samples.day_starts, np.random.default_rng(0))
    shuffled = replace(
        samples, ends=samples.ends[order], context=samples.context[order], labels=torch.randn(len(order))
    )
    np.testing.assert_allclose(model.score(shuffled), model.score(samples)[order], atol=1e-5)


@pytest.mark.parametrize("how", ["deleted", "changed"])
def test_no_feature_or_score_looks_ahead(market, market_directory, how):
    def compute_frames_before_cutoff():
        rich = make_film_dataset(
            window=10, fundamentals=["pe_ttm", "roe_ttm", *get_library("extended")], extra_features={"x": "$pb_mrq"}
        )
        daily = make_alpha360_dataset({**SEGMENTS, "train": ("2017-09-01", "2017-12-31")}, window=10, sampling=3)
        frames = [data.prepare("test", "feature", key) for data in (rich, daily) for key in ("raw", "infer")]
        frames += [FusionRanker(**QUICK).fit(rich).predict(rich), RSAPDFM(**QUICK).fit(daily).predict(daily)]
        return [pd.DataFrame(frame).loc[:"2019-04-30"] for frame in frames]

    activate_directory(market_directory)
    expected = compute_frames_before_cutoff()
    change_future(market, "2019-04-30", how).write(Path("files"))
    convert("files", "qlib")
    activate_directory("qlib")
    for actual, expected_frame in zip(compute_frames_before_cutoff(), expected, strict=True):
        assert len(expected_frame) > 200
        pd.testing.assert_frame_equal(actual, expected_frame, check_exact=True)


def test_a_day_scored_with_its_neighbours_equals_that_day_scored_alone(reader):
    """The TCN shares work between overlapping windows, among them later ones."""
    model = FusionRanker(**QUICK).fit(make_film_dataset(window=20))
    daily = make_film_dataset(window=20, sampling=1)
    together = model.predict(daily, slice("2019-03-01", "2019-04-30"))
    alone = model.predict(daily, slice("2019-04-01", "2019-04-01"))
    assert len(together) > 30 * len(alone) > 0
    pd.testing.assert_series_equal(together.loc[alone.index], alone, rtol=0, atol=1e-6)


def test_a_model_saved_on_a_gpu_holds_no_tensors_and_scores_without_one(reader):
    dataset = make_film_dataset(window=5)
    model = FusionRanker(**QUICK).fit(dataset)
    expected = model.predict(dataset)
    model.options = model.options.model_copy(update={"device": "cuda:63"})
    saved = pickle.dumps(model)
    assert b"torch" not in saved
    np.testing.assert_allclose(pickle.loads(saved).predict(dataset), expected, atol=1e-5)


@pytest.mark.parametrize("cls", [FusionRanker, RSAPDFM, FactorVAE])
def test_an_unknown_option_is_an_error(cls):
    with pytest.raises(InputError, match="Did you mean 'n_epochs'"):
        cls(n_epoch=1)
    with pytest.raises(InputError, match="lr=-1 is not valid"):
        cls(lr=-1)
