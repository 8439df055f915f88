"""An epoch's batches, each from one day."""

from itertools import pairwise

import numpy as np

# FiLM paper, section 4.2.3: smaller batches are discarded.
MIN_RANKED_STOCKS = 10


def compute_batch_spans(day_starts: np.ndarray, size: int | None) -> np.ndarray:
    """Return each batch's start and stop, shape (batches, 2). If `size` is None, a batch is a whole day."""
    days = np.column_stack([day_starts[:-1], day_starts[1:]])
    if size is None:
        return days
    spans = np.array([(start, min(start + size, stop)) for first, stop in days for start in range(first, stop, size)])
    return spans[np.diff(spans).ravel() >= MIN_RANKED_STOCKS] if len(spans) else days


def shuffle_within_days(day_starts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    order = np.arange(day_starts[-1])
    for start, stop in pairwise(day_starts):
        generator.shuffle(order[start:stop])
    return order
