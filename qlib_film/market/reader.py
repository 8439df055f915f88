"""Read a Qlib directory directly; Qlib's own reader spends far longer on each series."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qlib_film.errors import InputError, format_names, make_unknown_name_error
from qlib_film.market.codes import is_index

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2
MANIFEST = "qlib_film.json"
CALENDAR_FILE = "calendars/day.txt"
WEIGHTS_DIRECTORY = "index_weights"
SERIES_SUFFIX = ".day.bin"
STATE_DIRECTORY = ".qlib_film"
PENDING_MANIFEST = f"{STATE_DIRECTORY}/pending.json"
"""An append's manifest, which takes effect when the calendar reaches its `last_day`."""
GENERATION_FILE = f"{STATE_DIRECTORY}/generation"
"""An empty file, recreated whenever a value on an existing day may have changed."""

Span = tuple[int, int]
"""First and last day, as calendar indices."""
Pool = dict[str, list[Span]]
FileVersion = tuple[int, int] | None


def _get_file_version(path: str) -> FileVersion:
    try:
        status = os.stat(path)  # noqa: PTH116 - called once per series
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (FileNotFoundError, NotADirectoryError):
        return ""


def _parse_calendar(text: str) -> np.ndarray:
    return np.array([line[:10] for line in text.splitlines() if line.strip()], "datetime64[D]")


def _clip_lines(text: bytes, date: bytes) -> bytes:
    """The lines of a pool or weight file that start by `date`, with each span cut at that date."""
    if text.startswith(b"date,"):
        return b"".join([line for line in text.split() if line[:10] <= date])
    cells = text.replace(b" 00:00:00", b"").split()
    spans = zip(cells[::3], cells[1::3], cells[2::3], strict=False)
    return b"".join([code + first + (last if last < date else date) for code, first, last in spans if first <= date])


@dataclass(frozen=True)
class QlibDataReader:
    """One version of any daily Qlib directory.

    After days are appended, the reader still returns the version that it opened. After any other change by the
    converter, every read raises InputError.
    """

    root: Path
    days: np.ndarray = field(init=False, repr=False, compare=False)
    manifest: dict[str, Any] = field(init=False, repr=False, compare=False)
    """Empty for a directory that qlib_film did not write."""
    _calendar_version: FileVersion = field(init=False, repr=False)
    _generation: FileVersion = field(init=False, repr=False)
    _future_calendar: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        root = self.root
        calendar_version = _get_file_version(f"{root}/{CALENDAR_FILE}")
        days = _parse_calendar(_read_text(root / CALENDAR_FILE))
        if not len(days):
            raise InputError(
                f"No Qlib data in {root}. Create it with `qlib-film convert SOURCE --to {root}`, "
                "or set QLIB_DATA to your Qlib directory."
            )
        manifest = json.loads(_read_text(root / PENDING_MANIFEST) or "{}")
        if manifest.get("last_day") != str(days[-1]):
            manifest = json.loads(_read_text(root / MANIFEST) or "{}")
        if manifest.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError(f"{root} was written by a newer qlib_film. Upgrade the package.")
        vars(self).update(
            days=days,
            manifest=manifest,
            _calendar_version=calendar_version,
            _generation=_get_file_version(f"{root}/{GENERATION_FILE}"),
            _future_calendar=_read_text(root / "calendars/day_future.txt"),
        )
        self.require_unchanged()

    def require_unchanged(self, *, allow_append: bool = False) -> None:
        """Raise InputError if the directory was converted or appended to since this reader was created."""
        if allow_append and self._generation:
            is_unchanged = _get_file_version(f"{self.root}/{GENERATION_FILE}") == self._generation
        else:
            is_unchanged = _get_file_version(f"{self.root}/{CALENDAR_FILE}") == self._calendar_version
        if not is_unchanged:
            raise InputError(
                f"The data in {self.root} changed while this command was reading it, so its results would mix two "
                "versions. Run the command again."
            )

    @cached_property
    def future_days(self) -> np.ndarray:
        dates = _parse_calendar(self._future_calendar)
        return dates[dates > self.days[-1]]

    @property
    def security_names(self) -> dict[str, str]:
        """The latest name of each code; empty if the source had no security list."""
        return self.manifest.get("names", {})

    def list_pools(self) -> list[str]:
        return sorted(path.stem for path in (self.root / "instruments").glob("*.txt"))

    def read_pool(self, name: str) -> Pool:
        path = self.root / "instruments" / f"{name.lower()}.txt"
        text = _read_text(path)
        self.require_unchanged(allow_append=True)
        if not path.is_file():
            raise make_unknown_name_error(f"pool in {self.root}:", name, self.list_pools())
        if text not in self._parsed_pools:
            self._parsed_pools[text] = self._parse_pool(text)
        return {code: list(spans) for code, spans in self._parsed_pools[text].items()}

    @cached_property
    def _parsed_pools(self) -> dict[str, Pool]:
        """By the text of the pool's file, which a user may edit at any time."""
        return {}

    def _parse_pool(self, text: str) -> Pool:
        rows = [line.split("\t") for line in text.splitlines() if line.strip()]
        firsts = np.searchsorted(self.days, np.array([row[1][:10] for row in rows], "datetime64[D]"))
        stops = np.searchsorted(self.days, np.array([row[2][:10] for row in rows], "datetime64[D]"), side="right")
        pool: Pool = {}
        for row, first, stop in sorted(zip(rows, firsts.tolist(), stops.tolist(), strict=True)):
            if first < stop:
                pool.setdefault(row[0], []).append((first, stop - 1))
        return pool

    def read_index_weights(self, pool: str) -> "pd.DataFrame | None":
        """Official weights at each snapshot date's close: dates by codes, as fractions, NaN for non-members.

        Members without bars are included, and dates may precede the calendar. None if `pool` has no weights.
        """
        import pandas as pd

        path = self.root / WEIGHTS_DIRECTORY / f"{pool.lower()}.csv"
        rows = pd.read_csv(path, parse_dates=["date"]) if path.is_file() else None
        self.require_unchanged(allow_append=True)
        if rows is None or (rows := rows[rows["date"] <= self.days[-1]]).empty:
            return None
        return rows.pivot(index="date", columns="code", values="weight")

    def read(self, code: str, field: str, start: int, stop: int) -> np.ndarray:
        """The values at calendar indices `start` to `stop`, NaN where there are none."""
        return self.read_many([code], field, start, stop)[0]

    def read_many(self, codes: list[str], field: str, start: int, stop: int) -> np.ndarray:
        """Shape (codes, days)."""
        values = np.full((len(codes), stop - start), np.nan, "<f4")
        # A file may already hold the days of an append that this reader must not see.
        for row, code in zip(values[:, : max(len(self.days) - start, 0)], codes, strict=True):
            try:
                with open(f"{self.root}/features/{code.lower()}/{field}{SERIES_SUFFIX}", "rb", buffering=0) as file:  # noqa: PTH123
                    header = np.frombuffer(file.read(4), "<f4")
                    first = int(header[0]) if len(header) else stop
                    if start > first:
                        file.seek(4 * (start - first + 1))
                    file.readinto(row[max(first - start, 0) :].data)
            except FileNotFoundError:
                pass
        self.require_unchanged(allow_append=True)
        return values

    def has_field(self, field: str, codes: list[str]) -> bool:
        if field in self.manifest.get("empty_fields", ()):
            return False
        return any((self.root / "features" / code.lower() / f"{field}{SERIES_SUFFIX}").exists() for code in codes)

    def require_fields(self, fields: list[str], codes: list[str], remedy: str) -> None:
        if missing := [field for field in dict.fromkeys(fields) if not self.has_field(field, codes)]:
            raise InputError(f"The data in {self.root} is missing the fields {format_names(missing)}. {remedy}")

    def list_benchmarks(self) -> list[str]:
        codes = (path.name.upper() for path in (self.root / "features").iterdir())
        return sorted(code for code in codes if is_index(code) or code in self.manifest.get("indices", ()))

    def compute_fingerprint(self) -> str:
        """The data version: a digest that changes with any calendar, pool, weight or series."""
        digest = hashlib.sha256(self.days.tobytes() + self._future_calendar.encode())
        digest.update(repr((self.manifest, self._series_digest)).encode())
        for path in self._list_member_files():
            digest.update(path.name.encode() + path.read_bytes())
        self.require_unchanged()
        return digest.hexdigest()

    def compute_history_fingerprint(self, day: int) -> str:
        """A digest of the data up to calendar index `day`, inclusive, which an append of later days preserves."""
        date = str(self.days[day]).encode()
        digest = hashlib.sha256(self.days[: day + 1].tobytes() + self._series_digest.encode())
        digest.update(self.manifest.get("day_checksums", "")[: 8 * (day + 1)].encode())
        for path in self._list_member_files():
            if lines := _clip_lines(path.read_bytes(), date):
                digest.update(path.name.encode() + lines)
        self.require_unchanged(allow_append=True)
        return digest.hexdigest()

    def _list_member_files(self) -> list[Path]:
        return sorted([*self.root.glob("instruments/*.txt"), *self.root.glob(f"{WEIGHTS_DIRECTORY}/*.csv")])

    @cached_property
    def _series_digest(self) -> str:
        """A digest of the size and time of each series file that the manifest's `day_checksums` do not cover."""
        manifest = self.manifest if "day_checksums" in self.manifest else {}
        covered_files = {name + SERIES_SUFFIX for key in ("fields", "empty_fields") for name in manifest.get(key, ())}
        covered_codes = {code.lower() for key in ("stocks", "indices") for code in manifest.get(key, ())}
        digest = hashlib.sha256()
        for directory in sorted(os.scandir(self.root / "features"), key=lambda entry: entry.name):
            names = set(os.listdir(directory) if directory.is_dir() else ())  # noqa: PTH208
            for name in sorted(names - covered_files if directory.name in covered_codes else names):
                status = os.stat(f"{directory.path}/{name}")  # noqa: PTH116
                digest.update(f"{directory.name} {name} {status.st_size} {status.st_mtime_ns}".encode())
        return digest.hexdigest()
