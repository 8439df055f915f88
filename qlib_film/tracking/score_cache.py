"""The last per-seed or per-member scores of a model, so that records need not compute them again."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pandas as pd


class TimedScores(NamedTuple):
    scores: pd.DataFrame
    seconds: float


# Kept outside the models, so that no pickle contains it.
_last_scores: WeakKeyDictionary[Any, TimedScores] = WeakKeyDictionary()


def cache_test_scores(predict_seeds: Callable[..., pd.DataFrame]) -> Callable[..., pd.DataFrame]:
    """Decorate a model's `predict_seeds` to store its result on the test segment. Every call still computes it."""

    @wraps(predict_seeds)
    def predict_and_store(model: Any, dataset: Any, segment: Any = "test") -> pd.DataFrame:
        start_time = time.perf_counter()
        scores = predict_seeds(model, dataset, segment)
        if isinstance(segment, str) and segment == "test":
            _last_scores[model] = TimedScores(scores, time.perf_counter() - start_time)
        return scores

    return predict_and_store


def pop_test_scores(model: Any, index: pd.Index) -> TimedScores | None:
    """Remove and return the model's last test scores, or None unless they have exactly this `index`."""
    cached = _last_scores.pop(model, None)
    return cached if cached and cached.scores.index.equals(index) else None
