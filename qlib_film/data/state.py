"""What the converter carries from one day to the next for each security, so that an append equals a conversion."""

import io
from enum import IntEnum
from pathlib import Path

import numpy as np

from qlib_film.errors import InputError
from qlib_film.market.reader import STATE_DIRECTORY

STATE_FILE = f"{STATE_DIRECTORY}/securities.npy"
NO_DAY = -1


class RawPrices(IntEnum):
    """How well `close / factor` gives the price at which the stock traded."""

    EXACT = 0
    APPROXIMATE = 1
    UNKNOWN = 2


# Each field's type and initial value. Days are calendar indices; the floats belong to the last traded day.
_FIELDS = {
    "code": ("<i4", 0),
    "first_row_day": ("<i4", NO_DAY),
    "last_row_day": ("<i4", NO_DAY),
    "first_traded_day": ("<i4", NO_DAY),
    "last_traded_day": ("<i4", NO_DAY),
    "close": ("<f8", np.nan),
    "adj_factor": ("<f8", np.nan),
    "adj_close": ("<f8", np.nan),
    "growth": ("<f8", np.nan),
    "raw_prices": ("i1", RawPrices.EXACT),
    "scale": ("<f8", np.nan),
    "min_scale": ("<f8", 0.0),
    "max_scale": ("<f8", np.inf),
    "is_st": ("?", False),
    "days_within_st_limit": ("<i4", 0),
}


class HistoryConflict(InputError):
    """The new files change days that the directory holds, which takes a full conversion."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Cannot append: {reason}. Convert the whole history instead, without --append.")


def make_states(code_ids: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """One record for each of the sorted `code_ids`: a copy of its record in `known`, or the initial values."""
    states = np.empty(len(code_ids), [(name, dtype) for name, (dtype, _) in _FIELDS.items()])
    states[:] = tuple(value for _, value in _FIELDS.values())
    states["code"] = code_ids
    if known is not None:
        _, indices, known_indices = np.intersect1d(code_ids, known["code"], assume_unique=True, return_indices=True)
        states[indices] = known[known_indices]
    return states


def merge_states(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    states = np.concatenate([old[~np.isin(old["code"], new["code"])], new])
    return states[np.argsort(states["code"])]


def load_states(root: Path) -> np.ndarray:
    return np.load(root / STATE_FILE)


def serialise_states(states: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.save(stream, states)
    return stream.getvalue()
