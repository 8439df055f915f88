"""Read a directory of saved files into a buffer of bars and a set of tables."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from qlib_film.console import track
from qlib_film.data import table_parser
from qlib_film.data.bar_buffer import BarBuffer
from qlib_film.data.bar_files import convert_to_columns, normalise_file
from qlib_film.data.files import BLOCK_BYTES, name_file_in_errors, read_contents
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.store import STORE_FILE, read_settings
from qlib_film.data.table_parser import EXTRA_PREFIX, Layout
from qlib_film.data.tables import BARS, DAILY_VALUES, VALUATION_FIELDS, TableSchema
from qlib_film.errors import InputError
from qlib_film.market.reader import MANIFEST

MAX_FILES = 1_000_000
_STORE_FILES_PER_READ = 64
# A table without prices that has one of these adds to the bars; `volume` or `amount` alone may be a user's own.
_BAR_ONLY_COLUMNS = {*VALUATION_FIELDS, "close", "turn", "is_st", "tradestatus", "preclose", "adj_factor", "adj_close"}
_PARSE_ERRORS = (InputError, OSError, pl.exceptions.PolarsError)


class TablePart(NamedTuple):
    rows: pl.DataFrame
    name: str
    path: Path


class _TextPart(NamedTuple):
    body: bytes
    name: str
    file_index: int


def list_files(root: Path, *, include_hidden: bool = False) -> list[Path]:
    """Every file under `root`, except those of Qlib directories and in hidden subdirectories."""
    if not root.exists():
        raise InputError(f"{root} does not exist. Name the directory that holds your files.")
    if root.is_file():
        return [root]
    files: list[Path] = []
    visited = set()
    for parent, directories, names in os.walk(root, followlinks=True):
        is_qlib_directory = MANIFEST in names or {"calendars", "features", "instruments"} <= set(directories)
        if is_qlib_directory or (real_path := Path(parent).resolve()) in visited:
            directories.clear()
            continue
        visited.add(real_path)
        if STORE_FILE in names and read_settings(Path(parent)):
            names.remove(STORE_FILE)
        directories[:] = sorted(name for name in directories if include_hidden or not name.startswith("."))
        directory = Path(parent)
        files += [directory / name for name in sorted(names) if not name.startswith((".", "~$"))]
        if len(files) > MAX_FILES:
            raise InputError(f"{root} holds more than {MAX_FILES:,} files. Name the directory of the bars itself.")
    return files


class Source:
    """The bars' `file` column is an index into `files`."""

    def __init__(self, root: Path, bars: BarBuffer, adjustflag: int | None, quality_log: DataQualityLog) -> None:
        self.root, self.bars, self.adjustflag, self.quality_log = root, bars, adjustflag, quality_log
        self.is_store = bool(read_settings(root))
        self.files: list[Path] = []
        self.parts: dict[TableSchema, list[TablePart]] = defaultdict(list)
        # Text files of one layout are parsed in one call, which is several times as fast for small files.
        self._pending: dict[Layout, list[_TextPart]] = defaultdict(list)
        self._pending_bytes = 0

    def read(self, files: list[Path]) -> None:
        first_index = len(self.files)
        self.files += files
        groups = list(self._group_files(range(first_index, len(self.files))))
        for indices in track(groups, "Reading files", len(groups)):
            if len(indices) == 1 or not self._read_store_files(indices):
                for index in indices:
                    self._read_file(index)
        self._parse_pending()
        self.bars.flush()

    def _group_files(self, indices: range) -> Iterator[list[int]]:
        """Only a store's Parquet files of bars or of one report table are known to share their columns."""
        uniform = [self.root / "bars", *self.root.glob("reports/*")] if self.is_store else []
        for (parent, suffix), group in groupby(indices, lambda i: (self.files[i].parent, self.files[i].suffix)):
            members, size = list(group), _STORE_FILES_PER_READ if suffix == ".parquet" and parent in uniform else 1
            yield from (members[first : first + size] for first in range(0, len(members), size))

    def _read_store_files(self, indices: list[int]) -> bool:
        """False if the files differ in their columns, or if one has a fault that `_read_file` must name."""
        paths = [self.files[index] for index in indices]
        with suppress(*_PARSE_ERRORS):
            frame = pl.read_parquet(paths, glob=False, include_file_paths="_path")
            row_counts = frame.drop_in_place("_path").rle().struct.field("len").to_list()
            if len(row_counts) == len(paths) and (layout := table_parser.make_layout(frame.columns)):
                names = [path.name for path in paths]
                rows = table_parser.select_frame_rows(layout, frame)
                self._add_rows(
                    layout, table_parser.convert_cells(layout, rows, names, row_counts), names, indices, row_counts
                )
                return True
        return False

    def _read_file(self, index: int) -> None:
        path, has_table = self.files[index], False
        for layout, name, data in self._find_tables(path):
            has_table = True
            if isinstance(data, bytes) and layout.schema is BARS:
                self._pending[layout].append(_TextPart(data.rstrip(b"\r\n"), name, index))
                self._pending_bytes += len(data)
                if self._pending_bytes >= BLOCK_BYTES:
                    self._parse_pending()
            else:
                self._parse_part(layout, data, name, index)
        if not has_table:
            self.quality_log.add("files skipped, as they hold no known table", self._get_relative_name(path))

    @staticmethod
    def _find_tables(path: Path) -> Iterator[tuple[Layout, str, bytes | pl.DataFrame]]:
        with name_file_in_errors(path):
            for name, data in read_contents(path):
                if isinstance(data, pl.DataFrame):
                    if layout := table_parser.make_layout(data.columns):
                        yield layout, name, table_parser.select_frame_rows(layout, data)
                elif found := table_parser.find_layout(next(data, b"")):
                    yield from ((found[0], name, body) for body in chain([found[1]], data))

    def _get_relative_name(self, path: Path) -> str:
        return path.name if path == self.root else os.path.relpath(path, self.root)

    def _parse_pending(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, defaultdict(list), 0
        for layout, parts in pending.items():
            parts = [part for part in parts if part.body]
            bodies, names = [part.body for part in parts], [part.name for part in parts]
            row_counts, rows = [body.count(b"\n") + 1 for body in bodies], None
            with suppress(*_PARSE_ERRORS):
                if len(parts) > 1 and (cells := table_parser.read_text_rows(layout, bodies)).height == sum(row_counts):
                    rows = table_parser.convert_cells(layout, cells, names, row_counts)
            if rows is not None:
                self._add_rows(layout, rows, names, [part.file_index for part in parts], row_counts)
            else:
                for part in parts:
                    self._parse_part(layout, *part)

    def _parse_part(self, layout: Layout, data: bytes | pl.DataFrame, name: str, index: int) -> None:
        try:
            with name_file_in_errors(self.files[index]):
                cells = table_parser.read_text_rows(layout, [data]) if isinstance(data, bytes) else data
                rows = table_parser.parse_table(layout, cells, name)
        except InputError as error:
            # Many unrelated tables have a date column, and must not stop the conversion.
            if layout.schema is not DAILY_VALUES or _BAR_ONLY_COLUMNS & set(layout.get_column_names()):
                raise
            self.quality_log.add("files skipped, as they are not a table of date, code and values", str(error))
            return
        if rows.height:
            self._add_rows(layout, rows, [name], [index], [rows.height])

    def _add_rows(
        self, layout: Layout, rows: pl.DataFrame, names: list[str], indices: list[int], row_counts: list[int]
    ) -> None:
        file_indices = np.array(indices, np.int32).repeat(row_counts)
        has_extras = any(name.startswith(EXTRA_PREFIX) for name in rows.columns)
        if layout.schema is DAILY_VALUES and has_extras and not _BAR_ONLY_COLUMNS & set(rows.columns):
            rows = rows.rename({name: EXTRA_PREFIX + name for name in BARS.numbers}, strict=False)
        if layout.schema is not BARS:
            self.parts[layout.schema].append(
                TablePart(rows.with_columns(file=file_indices), names[0], self.files[indices[0]])
            )
        if layout.schema in (BARS, DAILY_VALUES) and set(BARS.numbers) & set(rows.columns):
            columns, start = convert_to_columns(layout, rows, self.adjustflag), 0
            for name, index, count in zip(names, indices, row_counts, strict=True):
                with name_file_in_errors(self.files[index]):
                    normalise_file(
                        {key: values[start : start + count] for key, values in columns.items()}, layout, name
                    )
                start += count
            columns.pop("is_bare", None)
            self.bars.add(columns | {"file": file_indices})

    def take_table(self, schema: TableSchema) -> pl.DataFrame | None:
        """Remove and return all rows of `schema`."""
        parts = self.parts.pop(schema, None)
        return pl.concat([part.rows for part in parts], how="diagonal") if parts else None
