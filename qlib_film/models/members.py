"""Construct and call any Qlib model as a component of another."""

from typing import Any

import pandas as pd
from qlib.data.dataset import DatasetH
from qlib.model.base import Model

from qlib_film.qlib_adapter import resolve_config


def make_model(config: dict[str, Any]) -> Model:
    cls, arguments = resolve_config(config)
    return cls(**arguments)


def list_option_names(cls: type) -> list[str]:
    """Return the options of a model class that declares an `options_type`; empty for any other class."""
    return list(cls.options_type.model_fields) if hasattr(cls, "options_type") else []


def is_lightgbm_class(cls: type) -> bool:
    """Qlib's models are imported only on this call, as their package imports torch."""
    return issubclass(cls, resolve_config("qlib.contrib.model.gbdt.LGBModel")[0])


def is_xgboost_class(cls: type) -> bool:
    return issubclass(cls, resolve_config("qlib.contrib.model.xgboost.XGBModel")[0])


def predict_scores(model: Model, dataset: DatasetH, segment: Any) -> pd.Series:
    """Return the scores as a Series. Some of Qlib's models take no `segment`, and some return a DataFrame."""
    scores = model.predict(dataset) if segment == "test" else model.predict(dataset, segment)
    return (scores.iloc[:, 0] if isinstance(scores, pd.DataFrame) else scores).rename("score")
