"""Feature importance of gradient-boosted trees, alone or inside a Blend or a Rolling."""

from typing import Any

import numpy as np
import pandas as pd

from qlib_film.models.blend import Blend
from qlib_film.models.rolling import Rolling


def list_members(model: Any) -> list[Any]:
    """Return a Blend's members, or any other model alone."""
    return list(model.members.values()) if isinstance(model, Blend) else [model]


def _read_split_gains(booster: Any) -> np.ndarray | None:
    """Return the total gain by feature index of a LightGBM, XGBoost or CatBoost booster; None for anything else."""
    if hasattr(booster, "feature_importance"):
        return booster.feature_importance(importance_type="gain")
    if hasattr(booster, "get_score"):
        gains = booster.get_score(importance_type="total_gain")
        names = booster.feature_names or [f"f{index}" for index in range(booster.num_features())]
        return np.array([gains.get(name, 0.0) for name in names])
    return booster.get_feature_importance() if hasattr(booster, "get_feature_importance") else None


def compute_tree_importance(model: Any, feature_names: list[str]) -> pd.DataFrame:
    """Return each feature's share of the split gain in column "all"; no columns for a model without trees.

    A Blend adds a column per member with trees, and a Rolling one per window. "all" is their weighted mean.
    """
    if isinstance(model, Blend):
        parts, weights = model.members, model.options["weights"]
    elif isinstance(model, Rolling):
        parts, weights = {f"from {start:%F}": fit[0] for start, fit in model.fits.items()}, {}
    else:
        gains = _read_split_gains(getattr(model, "model", None))
        if gains is None or len(gains) != len(feature_names) or not gains.sum():
            return pd.DataFrame(index=feature_names)
        return pd.DataFrame({"all": gains / gains.sum()}, feature_names)
    tables = {name: compute_tree_importance(part, feature_names) for name, part in parts.items()}
    shares = pd.DataFrame({name: table["all"] for name, table in tables.items() if "all" in table}, feature_names)
    if shares.columns.empty:
        return shares
    mean = np.average(shares, axis=1, weights=[weights.get(name, 1.0) for name in shares])
    return shares.assign(all=mean)
