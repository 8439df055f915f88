"""Collect bars from files in any order, and return them in batches of whole securities, in bounded memory."""

import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import polars as pl

from qlib_film.data.bar_files import find_index_rows
from qlib_film.data.units import Columns

MAX_MEMORY_BYTES = 1 << 30
CHUNK_ROWS = 400_000
BATCH_ROWS = 200_000
BATCH_SECURITIES = 1500
OPENING_DAYS = 10
"""Two codes that agree on price and volume for this many days are one firm."""
DATE_COUNT = 1 << 16
"""Dates are held as days since 1970, which stay below this until 2149."""


def make_sort_keys(code_ids: np.ndarray, dates: np.ndarray) -> np.ndarray:
    return code_ids.astype(np.int64) * DATE_COUNT + dates.view(np.int64)


def find_run_starts(values: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, values[1:] != values[:-1])[: len(values)])


def concatenate_columns(parts: list[Columns]) -> Columns:
    """A column that a part lacks is NaN there."""
    if len(parts) == 1:
        return parts[0]
    types = {name: values.dtype for part in parts for name, values in part.items()}
    return {
        name: np.concatenate([p[name] if name in p else np.full(len(p["code"]), np.nan, dtype) for p in parts])
        for name, dtype in types.items()
    }


def sort_columns(columns: Columns) -> Columns:
    keys = make_sort_keys(columns["code"], columns["date"])
    if (keys[1:] >= keys[:-1]).all():
        return columns
    order = np.argsort(keys, kind="stable")
    return {name: values.take(order) for name, values in columns.items()}


class _SpilledColumn(NamedTuple):
    offset: int
    dtype: np.dtype


class _Chunk(NamedTuple):
    """Rows sorted by code and date. Those of `code_ids[i]` start at `starts[i]`."""

    code_ids: np.ndarray
    starts: np.ndarray
    columns: dict[str, np.ndarray | _SpilledColumn]


class BarBuffer:
    """Chunks beyond MAX_MEMORY_BYTES go to a temporary file in `spill_directory`."""

    def __init__(self, spill_directory: Path) -> None:
        self.column_names: set[str] = set()
        self.row_counts = np.zeros(DATE_COUNT, np.int64)
        """The number of rows with prices on each date."""
        self.last_traded_date = 0
        self._spill_directory = spill_directory
        self._spill_file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._pending: list[Columns] = []
        self._pending_row_count = self._memory_bytes = 0
        self._chunks: list[_Chunk] = []
        self._extents: list[pl.DataFrame] = []
        self._openings: list[pl.DataFrame] = []

    def add(self, columns: Columns) -> None:
        self._pending.append(columns)
        self._pending_row_count += len(columns["code"])
        self.column_names.update(columns)
        if self._pending_row_count >= CHUNK_ROWS:
            self.flush()

    def flush(self) -> None:
        if not self._pending_row_count:
            return
        columns = sort_columns(concatenate_columns(self._pending))
        self._pending, self._pending_row_count = [], 0
        starts = find_run_starts(columns["code"])
        if "has_prices" in columns:
            self._summarise(columns)
        self._memory_bytes += sum(values.nbytes for values in columns.values())
        spill = self._memory_bytes > MAX_MEMORY_BYTES
        stored = {name: self._spill(values) if spill else values for name, values in columns.items()}
        self._chunks.append(_Chunk(columns["code"][starts], np.append(starts, len(columns["code"])), stored))

    def _summarise(self, columns: Columns) -> None:
        has_prices = columns["has_prices"] == 1
        code_ids, dates = columns["code"][has_prices], columns["date"].view(np.int64)[has_prices]
        starts = find_run_starts(code_ids)
        stops = np.append(starts[1:], len(dates))
        self._extents.append(pl.DataFrame({"code": code_ids[starts], "first": dates[starts], "last": dates[stops - 1]}))
        self.row_counts += np.bincount(dates, minlength=DATE_COUNT)

        is_traded = has_prices & (columns["close"] > 0) & ~find_index_rows(columns["code"])
        for name in {"volume", "tradestatus"} & columns.keys():
            is_traded &= columns[name] != 0
        rows = np.flatnonzero(is_traded)
        self.last_traded_date = int(columns["date"].view(np.int64)[rows].max(initial=self.last_traded_date))
        if "volume" in columns:
            rows = rows[find_run_starts(make_sort_keys(columns["code"], columns["date"])[rows])]
            traded_ids = columns["code"][rows]
            is_opening = np.append(np.ones(OPENING_DAYS, bool), traded_ids[OPENING_DAYS:] != traded_ids[:-OPENING_DAYS])
            rows = rows[is_opening[: len(rows)]]
            opening = pl.DataFrame({name: columns[name][rows] for name in ("code", "date", "close", "volume")})
            # Reduced at once: with one file a day, every chunk has an opening for every code.
            opening = pl.concat([*self._openings, opening]).unique(["code", "date"]).sort("code", "date")
            self._openings = [opening.group_by("code", maintain_order=True).head(OPENING_DAYS)]

    def _spill(self, values: np.ndarray) -> _SpilledColumn:
        self._spill_file = self._spill_file or tempfile.TemporaryFile(dir=self._spill_directory)  # noqa: SIM115
        column = _SpilledColumn(self._spill_file.seek(0, 2), values.dtype)
        self._spill_file.write(values.view(np.uint8).data)
        return column

    def close(self) -> None:
        self._chunks.clear()
        if self._spill_file:
            self._spill_file.close()

    def get_extents(self) -> pl.DataFrame:
        """The `first` and `last` date on which each `code` has a row with prices."""
        empty = pl.DataFrame(schema={"code": pl.Int32, "first": pl.Int64, "last": pl.Int64})
        extents = pl.concat([empty, *self._extents]).group_by("code")
        return extents.agg(pl.col("first").min(), pl.col("last").max()).sort("code")

    def get_openings(self) -> pl.DataFrame | None:
        """The first OPENING_DAYS traded rows of each stock: code, date, close and volume."""
        return self._openings[0] if self._openings else None

    def plan_batches(self) -> list[range]:
        """Ranges of code ids with about BATCH_ROWS rows each, and at most about BATCH_SECURITIES securities."""
        if not self._chunks:
            return []
        code_ids, indices = np.unique(np.concatenate([chunk.code_ids for chunk in self._chunks]), return_inverse=True)
        row_counts = np.bincount(indices, np.concatenate([np.diff(chunk.starts) for chunk in self._chunks]))
        sizes = np.maximum(row_counts, BATCH_ROWS / BATCH_SECURITIES)
        firsts = code_ids[find_run_starts(sizes.cumsum() // BATCH_ROWS)].tolist()
        return [range(first, stop) for first, stop in zip(firsts, [*firsts[1:], code_ids[-1] + 1], strict=True)]

    def read(self, code_ids: range) -> Columns:
        """The rows of `code_ids`, sorted by code and date."""
        return sort_columns(concatenate_columns(list(self._read_parts(code_ids))))

    def _read_parts(self, code_ids: range) -> Iterable[Columns]:
        for chunk in self._chunks:
            start, stop = chunk.starts[np.searchsorted(chunk.code_ids, [code_ids.start, code_ids.stop])].tolist()
            if start < stop:
                yield {name: self._read_slice(column, start, stop) for name, column in chunk.columns.items()}

    def _read_slice(self, column: np.ndarray | _SpilledColumn, start: int, stop: int) -> np.ndarray:
        if isinstance(column, np.ndarray):
            return column[start:stop]
        values = np.empty(stop - start, column.dtype)
        assert self._spill_file
        with self._lock:
            self._spill_file.seek(column.offset + start * values.itemsize)
            self._spill_file.readinto(values.view(np.uint8).data)  # type: ignore[attr-defined]
        return values
