"""A weighted average of any Qlib models."""

from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat
from qlib.data.dataset import DatasetH
from qlib.model.base import Model

from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.handlers.base import PanelHandler
from qlib_film.models.members import list_option_names, predict_scores
from qlib_film.options import Options
from qlib_film.qlib_adapter import resolve_config
from qlib_film.stats.regression import compute_daily_residuals
from qlib_film.tracking.score_cache import cache_test_scores
from qlib_film.tracking.validation import check_active_task

SHARED_OPTIONS = ("n_epochs", "early_stop", "lr", "seeds", "device")
_INDUSTRY = "industry"


class BlendOptions(Options):
    members: dict[str, dict[str, Any]] = Field(min_length=1)
    weights: dict[str, PositiveFloat] = Field(default={})
    neutralise: list[str] = Field(default=[])
    strength: float = Field(1.0, ge=0, le=1)


class Blend(Model):
    """Averages the members' scores, standardised by day, and removes `strength` of the exposure to `neutralise`.

    Each of SHARED_OPTIONS is passed on to qlib_film's models among the members.
    """

    options_type = BlendOptions

    def __init__(self, **options: Any) -> None:
        shared = {name: options.pop(name) for name in SHARED_OPTIONS if name in options}
        self.options = dict(BlendOptions.parse(type(self).__name__, options))
        self.members: dict[str, Model] = {}
        for name, config in self.options["members"].items():
            cls, arguments = resolve_config(config)
            accepted = SHARED_OPTIONS if issubclass(cls, Blend) else list_option_names(cls)
            self.members[name] = cls(**arguments | {key: value for key, value in shared.items() if key in accepted})
        for name in self.options["weights"].keys() - self.members.keys():
            raise make_unknown_name_error("member in weights:", name, self.members)

    def check_dataset(self, dataset: DatasetH) -> None:
        """Raise InputError unless `dataset` provides everything in `neutralise`."""
        if isinstance(dataset.handler, PanelHandler):
            dataset.handler.check_exposures(self.options["neutralise"])
            return
        features = dataset.handler.get_cols("feature")
        for name in set(self.options["neutralise"]) - set(features):
            raise make_unknown_name_error("feature to neutralise:", name, features)

    def fit(self, dataset: DatasetH, reweighter: None = None) -> "Blend":
        if reweighter is not None:
            raise InputError("Blend does not weight samples. Remove the reweighter.")
        check_active_task()
        self.check_dataset(dataset)
        for member in self.members.values():
            member.fit(dataset)
        return self

    @cache_test_scores
    def predict_seeds(self, dataset: DatasetH, segment: Any = "test") -> pd.DataFrame:
        """Return one column of standardised scores for each member."""
        scores = pd.concat(
            {name: predict_scores(model, dataset, segment) for name, model in self.members.items()}, axis=1
        )
        by_day = scores.astype(np.float64).groupby(level="datetime")
        return ((scores - by_day.transform("mean")) / by_day.transform("std")).fillna(0)

    def predict(self, dataset: DatasetH, segment: Any = "test") -> pd.Series:
        weights = pd.Series({name: self.options["weights"].get(name, 1.0) for name in self.members})
        scores = self.predict_seeds(dataset, segment) @ (weights / weights.sum())
        if names := self.options["neutralise"]:
            residuals = compute_daily_residuals(scores, *_compute_exposures(dataset, segment, scores.index, names))
            scores += self.options["strength"] * (residuals - scores)
        return scores.rename("score")


def _compute_exposures(
    dataset: DatasetH, segment: Any, index: pd.MultiIndex, names: list[str]
) -> tuple[pd.DataFrame, pd.Series | None]:
    """Return the numeric regressors, and the industries if `names` includes them."""
    if isinstance(dataset.handler, PanelHandler):
        return dataset.handler.compute_exposures(index, names)
    exposures = dataset.prepare(segment, "feature")[names].reindex(index)
    return exposures.drop(columns=_INDUSTRY, errors="ignore"), exposures.get(_INDUSTRY)
