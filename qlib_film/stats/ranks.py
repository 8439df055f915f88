"""Cross-sectional ranks."""

import numpy as np


def rank_rows(values: np.ndarray, members: np.ndarray, *, winsorise: float = 0.0) -> np.ndarray:
    """Rank each row among its members, ties averaged, on [-0.5, 0.5]; missing is 0 (FiLM paper, equation 12).

    A non-member's value is ranked against the members' values. `winsorise` first clips that fraction of each tail.

    >>> rank_rows(np.array([[5, 1, 5, np.nan, 2.0]]), np.array([[1, 1, 1, 1, 0]], bool)).tolist()
    [[0.25, -0.5, 0.25, 0.0, -0.25]]
    """
    row_count, width = values.shape
    if not values.size:
        return np.zeros(values.shape, np.float32)
    is_finite = np.isfinite(values)
    members = members & is_finite
    counts = np.count_nonzero(members, axis=1)
    if winsorise:
        values = _clip_tails(values, members, counts, winsorise)
    # Replace NaN with +inf; NaN disables NumPy's SIMD argsort.
    values = np.where(is_finite, values, np.inf)
    order = (np.argsort(values, axis=1) + np.arange(0, values.size, width)[:, None]).ravel()
    ordered = values.ravel().take(order)

    starts_tie = np.ones(values.size + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts_tie[1:-1])
    starts_tie[::width] = True
    edges = np.flatnonzero(starts_tie)
    members_before = np.zeros(values.size + 1, np.int32)
    np.cumsum(members.ravel().take(order), dtype=np.int32, out=members_before[1:])
    at_edges = members_before.take(edges)
    # The count of members below a value plus the count at or below it equals 2 * mean rank - 1.
    doubled = np.empty(values.size, np.int32)
    doubled[order] = np.repeat(at_edges[:-1] + at_edges[1:], np.diff(edges))
    centre = (2 * members_before[:-1:width] + counts).astype(np.int32)
    ranks = (doubled.reshape(row_count, width) - centre[:, None]).astype(np.float32)
    ranks /= (2 * np.maximum(counts - 1, 1)).astype(np.float32)[:, None]
    ranks[~is_finite] = 0
    return np.clip(ranks, -0.5, 0.5, out=ranks)


def _clip_tails(values: np.ndarray, members: np.ndarray, counts: np.ndarray, fraction: float) -> np.ndarray:
    ordered = np.sort(np.where(members, values, np.inf), axis=1)
    last = np.maximum(counts - 1, 0)[:, None]
    positions = last * np.array([fraction, 1 - fraction])
    below = positions.astype(int)
    low, high = (np.take_along_axis(ordered, np.minimum(i, last), axis=1) for i in (below, below + 1))
    with np.errstate(invalid="ignore"):
        bounds = np.nan_to_num(low + (high - low) * (positions - below))
    return np.clip(values, bounds[:, :1], bounds[:, 1:])
