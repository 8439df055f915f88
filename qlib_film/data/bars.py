"""A batch of daily bars, sorted by security and date, and the merging of duplicate rows."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from qlib_film.data.bar_buffer import find_run_starts, make_sort_keys
from qlib_film.data.bar_files import find_index_rows
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.tables import BARS
from qlib_film.data.units import Columns
from qlib_film.errors import InputError
from qlib_film.market.codes import decode_code

# Spreadsheets and single-precision files drop the later digits, and vendors round these columns differently.
_RELATIVE_TOLERANCE = 1e-6
_ROUNDING = {"volume": 100, "amount": 100, "turn": 0.01, "pct_chg": 0.01}


@dataclass
class Bars:
    """A column that the files lack reads as NaN. `files` resolves the `file` column."""

    columns: Columns
    files: list[Path]

    def __len__(self) -> int:
        return len(self.columns["code"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each security."""
        return find_run_starts(self.columns["code"])

    @cached_property
    def row_counts(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self))

    @cached_property
    def ends(self) -> np.ndarray:
        """The last row of each security."""
        return self.starts + self.row_counts - 1

    @cached_property
    def is_index(self) -> np.ndarray:
        return self.repeat(find_index_rows(self.get_code_ids()))

    def get_code_ids(self) -> np.ndarray:
        return self.columns["code"][self.starts]

    def get_rows(self, security: int) -> slice:
        return slice(self.starts[security], self.ends[security] + 1)

    def select(self, rows: np.ndarray | slice) -> "Bars":
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        return Bars({name: values[rows] for name, values in self.columns.items()}, self.files)

    def repeat(self, values: np.ndarray) -> np.ndarray:
        """Expand one value per security to one per row."""
        return values.repeat(self.row_counts)

    def count(self, mask: np.ndarray) -> np.ndarray:
        """The number of True rows of each security."""
        return np.add.reduceat(mask, self.starts, dtype=np.int64)

    def shift(self, values: np.ndarray, initial: np.ndarray | float) -> np.ndarray:
        """Each row's previous value; `initial` on a security's first row."""
        shifted = np.roll(values, 1)
        shifted[self.starts] = initial
        return shifted

    def find_traded_rows(self) -> np.ndarray:
        """BaoStock serves flat rows for suspended days, which must not look like trades."""
        return (self["close"] > 0) & (self["tradestatus"] != 0) & (~(self["volume"] <= 0) | self.is_index)

    def describe_row(self, row: int) -> str:
        return f"{decode_code(self['code'][row])} on {self['date'][row]} in {self.files[self['file'][row]]}"

    def log_rows(self, quality_log: DataQualityLog, kind: str, mask: np.ndarray) -> None:
        rows = np.flatnonzero(mask)
        firsts = find_run_starts(self["code"][rows])
        for row, count in zip(rows[firsts].tolist(), np.diff(firsts, append=len(rows)).tolist(), strict=True):
            quality_log.add(kind, f"{decode_code(self['code'][row])} {self['date'][row]}", count)


def require_daily(bars: Bars) -> None:
    dates = bars["date"].view(np.int64)
    gaps = dates - bars.shift(dates, dates[bars.starts])
    is_sparse = (bars.row_counts > 3) & (bars.count(gaps >= 5) > 0.75 * (bars.row_counts - 1))
    if is_sparse.any():
        rows = bars.get_rows(int(is_sparse.argmax()))
        raise InputError(
            f"{bars.files[bars['file'][rows.start]]}: these are not daily bars; the rows of "
            f"{decode_code(bars['code'][rows.start])} are about {np.median(gaps[rows]):.0f} days apart. "
            'Download them with frequency="d".'
        )


def merge_duplicates(bars: Bars, quality_log: DataQualityLog) -> Bars:
    """One row per security and date, which joins columns that are spread over several files."""
    starts = find_run_starts(make_sort_keys(bars["code"], bars["date"]))
    if len(starts) == len(bars):
        return bars
    merged = bars.select(starts)
    for name in (name for name in BARS.numbers if name in bars.columns):
        low, high = np.fmin.reduceat(bars[name], starts), np.fmax.reduceat(bars[name], starts)
        conflicts = high - low > _RELATIVE_TOLERANCE * np.maximum(np.abs(high), 1) + _ROUNDING.get(name, 0)
        if conflicts.any():
            row = conflicts.argmax()
            file_indices = np.unique(bars["file"][starts[row] : np.append(starts, len(bars))[row + 1]])
            raise InputError(
                f"Conflicting duplicate rows for {decode_code(merged['code'][row])} on {merged['date'][row]}: {name} "
                f"is both {low[row]:.10g} and {high[row]:.10g} in "
                f"{' and '.join(str(bars.files[index]) for index in file_indices)}. "
                "Keep one daily row for each stock and date."
            )
        merged.columns[name] = high
    has_prices = bars["has_prices"] == 1
    price_counts = np.add.reduceat(has_prices, starts, dtype=np.int64)
    price_files = np.maximum.reduceat(np.where(has_prices, bars["file"], 0), starts)
    merged.columns["has_prices"] = (price_counts > 0).astype(np.float32)
    merged.columns["file"] = np.where(price_counts > 0, price_files, merged["file"])
    merged.log_rows(quality_log, "repeated rows counted once", price_counts > 1)
    return merged
