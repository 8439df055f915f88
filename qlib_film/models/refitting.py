"""Fit a model without a valid segment, for the epochs or boosting rounds that an earlier fit found."""

import warnings
from typing import Any

from qlib.data.dataset import DatasetH
from qlib.model.base import Model

from qlib_film.models.blend import Blend
from qlib_film.models.members import is_lightgbm_class, is_xgboost_class

# Qlib's other models that stop early have one of these attributes, and cannot fit without a valid segment.
_EARLY_STOPPING_ATTRIBUTES = ("early_stop", "early_stop_rounds", "early_stopping_rounds", "n_epochs", "_params")
_XGBOOST_EVALUATION_ROWS = 100

TrainingLength = int | dict[Any, Any] | None
"""Boosting rounds, a network's epochs (by seed), a Blend's lengths by member, or None for a closed-form model."""


def _is_network(model: Model) -> bool:
    """Duck typing keeps torch out of this module's imports."""
    return hasattr(type(model), "best_epochs")


def list_leaf_models(model: Model) -> list[Model]:
    """Return `model` or, for a Blend, its members, recursively."""
    if isinstance(model, Blend):
        return [leaf for member in model.members.values() for leaf in list_leaf_models(member)]
    return [model]


def list_networks(model: Model) -> list[Model]:
    return [leaf for leaf in list_leaf_models(model) if _is_network(leaf)]


def list_models_needing_validation(model: Model) -> list[Model]:
    """Return the models in `model` that `fit_model` cannot fit without a valid segment."""
    return [
        leaf
        for leaf in list_leaf_models(model)
        if not _is_network(leaf)
        and any(hasattr(leaf, name) for name in _EARLY_STOPPING_ATTRIBUTES)
        and not (is_lightgbm_class(type(leaf)) or is_xgboost_class(type(leaf)))
    ]


def get_training_length(model: Model, network_epochs: int | None = None) -> TrainingLength:
    """Return the training length at which a fitted `model` was best. `network_epochs` overrides that of networks."""
    if isinstance(model, Blend):
        return {name: get_training_length(member, network_epochs) for name, member in model.members.items()}
    if _is_network(model):
        return network_epochs or model.best_epochs
    if is_lightgbm_class(type(model)):
        return model.model.best_iteration or model.model.current_iteration()
    if is_xgboost_class(type(model)):
        return getattr(model.model, "best_iteration", model.model.num_boosted_rounds() - 1) + 1
    return None


class _TrainOnlyDataset:
    """Qlib's XGBModel always reads a valid segment. This gives it a few training rows, which are only logged."""

    def __init__(self, dataset: DatasetH) -> None:
        self.dataset = dataset

    def prepare(self, segments: list[str], **options: Any) -> list[Any]:
        frame = self.dataset.prepare("train", **options)
        return [frame if name == "train" else frame.tail(_XGBOOST_EVALUATION_ROWS) for name in segments]


def fit_model(model: Model, dataset: DatasetH, length: Any = None, warm_start: Model | None = None) -> None:
    """Fit `model` for `length`, a TrainingLength, if given. Networks start from the weights in `warm_start`."""
    if length is None and warm_start is None:
        model.fit(dataset)
    elif isinstance(model, Blend):
        model.check_dataset(dataset)
        for name, member in model.members.items():
            fit_model(member, dataset, length and length[name], warm_start and warm_start.members[name])
    elif _is_network(model):
        model.fit(dataset, epochs=length, warm_start=warm_start)
    elif length and is_xgboost_class(type(model)):
        model.fit(_TrainOnlyDataset(dataset), num_boost_round=length, early_stopping_rounds=None, evals_result={})
    elif length:
        # This parameter takes precedence over `num_boost_round` and its aliases.
        model.params = model.params | {"num_iterations": length}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Only training set found")
            model.fit(dataset)
    else:
        model.fit(dataset)
