import numpy as np
import pandas as pd
import pytest
from qlib.contrib.model.gbdt import LGBModel
from qlib.contrib.model.linear import LinearModel
from qlib.contrib.model.xgboost import XGBModel

from qlib_film.analysis.importance import compute_tree_importance
from qlib_film.models import Blend, Rolling

NAMES = ["constant", "a", "b"]
LINEAR = {"class": "LinearModel", "module_path": "qlib.contrib.model.linear"}


def fit_trees(cls, feature):
    """Return a Qlib model whose target is one of NAMES."""
    import lightgbm
    import xgboost

    features = np.random.default_rng(0).random((200, 3)) * [0, 1, 1]
    model, target = cls(), features[:, NAMES.index(feature)]
    if cls is LGBModel:
        model.model = lightgbm.train({"verbosity": -1, "num_threads": 1}, lightgbm.Dataset(features, target), 3)
    else:
        model.model = xgboost.train({"nthread": 1}, xgboost.DMatrix(features, target), 3)
    return model


@pytest.mark.parametrize("cls", [LGBModel, XGBModel])
def test_trees_credit_the_feature_that_sets_the_target(cls):
    importance = compute_tree_importance(fit_trees(cls, "b"), NAMES)
    assert importance["all"].to_list() == pytest.approx([0, 0, 1], abs=0.01)


def test_blends_weight_their_tree_members_and_windows_are_averaged():
    blend = Blend(members=dict.fromkeys(["first", "second", "linear"], LINEAR), weights={"first": 3})
    blend.members |= {"first": fit_trees(LGBModel, "a"), "second": fit_trees(XGBModel, "b")}
    importance = compute_tree_importance(blend, NAMES)
    assert list(importance) == ["first", "second", "all"]
    assert importance["all"].to_list() == pytest.approx([0, 0.75, 0.25], abs=0.01)

    rolling = Rolling(model=LINEAR)
    rolling.fits = {pd.Timestamp("2020"): (blend, None), pd.Timestamp("2021"): (blend.members["second"], None)}
    assert compute_tree_importance(rolling, NAMES)["all"].to_list() == pytest.approx([0, 0.375, 0.625], abs=0.01)
    assert compute_tree_importance(LinearModel(), NAMES).columns.empty
