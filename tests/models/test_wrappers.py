"""Blend: a weighted average of models, neutral to features and industries."""

import pickle

import numpy as np
import pandas as pd
import pytest
from qlib.data import D

from qlib_film.errors import InputError
from qlib_film.models import Blend
from tests.helpers import make_film_dataset

RIDGE = {
    "class": "LinearModel",
    "module_path": "qlib.contrib.model.linear",
    "kwargs": {"estimator": "ridge", "alpha": 9},
}
NETWORK = {"class": "FusionRanker", "module_path": "qlib_film.models", "kwargs": {"hidden": 8}}


def test_a_blend_is_the_weighted_mean_of_standardised_members(reader):
    dataset = make_film_dataset(window=5)
    blend = Blend(members={"ridge": RIDGE, "net": NETWORK}, weights={"net": 3}, n_epochs=1, seeds=[1]).fit(dataset)
    assert list(blend.members["net"].weights) == [1]
    parts = [
        member.predict(dataset).groupby("datetime").transform(lambda scores: (scores - scores.mean()) / scores.std())
        for member in blend.members.values()
    ]
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(blend)).predict(dataset), (parts[0] + 3 * parts[1]) / 4, atol=1e-4
    )


@pytest.mark.parametrize("names", [["turn20"], ["industry"], ["industry", "turn20"]])
def test_neutralising_removes_its_share_of_a_least_squares_fit(reader, names):
    dataset, day = make_film_dataset(window=2), "2019-06-28"
    raw, neutral = (
        Blend(members={"ridge": RIDGE}, neutralise=chosen, strength=0.75).fit(dataset).predict(dataset).loc[day]
        for chosen in ([], names)
    )
    industries = D.features(list(raw.index), ["$industry"], day, day).droplevel("datetime")["$industry"]
    columns = {"industry": pd.get_dummies(industries), "turn20": dataset.prepare("test")["turn20"].loc[day]}
    design = pd.concat([columns[name] for name in names], axis=1).assign(constant=1).loc[raw.index].to_numpy(float)
    assert industries.nunique() > 2
    np.testing.assert_allclose(neutral, raw - 0.75 * design @ np.linalg.pinv(design) @ raw, atol=1e-6)


def test_an_unknown_feature_to_neutralise_fails_before_training(reader):
    with pytest.raises(InputError, match=r"Did you mean .*'turn20'"):
        Blend(members={"ridge": RIDGE}, neutralise=["turn2"]).fit(make_film_dataset(window=2))
