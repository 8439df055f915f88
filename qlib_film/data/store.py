"""The raw store: BaoStock's tables as Parquet files, and a ledger of what has been asked for."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import polars as pl
from filelock import FileLock, Timeout

from qlib_film.data.state import STATE_FILE
from qlib_film.data.tables import get_canonical_name
from qlib_film.errors import InputError

STORE_FILE = "qlib_film_store.json"
STORE_FORMAT = 1
_CONVERSION_FILE = ".converted.json"


def read_settings(root: Path) -> dict[str, Any]:
    """What the store was asked to hold; empty if `root` is no store."""
    if not (root / STORE_FILE).is_file():
        return {}
    settings = json.loads((root / STORE_FILE).read_text())
    if settings.pop("format") > STORE_FORMAT:
        raise InputError(f"The store {root} was written by a newer qlib_film. Upgrade the package.")
    return settings


def _write_atomically(path: Path, content: bytes | pl.DataFrame) -> None:
    """The file is old or new, never half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    with draft.open("wb") as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            content.write_parquet(file, statistics=False)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class ConversionRecord:
    """Which version of each of a store's `files` the last conversion read, so that an append reads only the rest."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self._root, self._files = root, files
        statuses, prefix = (path.stat() for path in files), str(root)
        names = (str(path).removeprefix(prefix) for path in files)
        self._versions = [f"{name} {s.st_size} {s.st_mtime_ns}" for name, s in zip(names, statuses, strict=True)]

    def list_changed_files(self, target: Path) -> list[Path] | None:
        """None unless the store was last converted to `target`."""
        if not is_last_converted_to(self._root, target):
            return None
        converted = set(_read_conversion_record(self._root)["files"])
        return [path for path, version in zip(self._files, self._versions, strict=True) if version not in converted]

    def save(self, target: Path) -> None:
        record = {"directory": _compute_directory_digest(target), "files": self._versions}
        with suppress(OSError):  # A read-only store can still be converted.
            _write_atomically(self._root / _CONVERSION_FILE, json.dumps(record).encode())


def _read_conversion_record(root: Path) -> dict[str, Any]:
    path = root / _CONVERSION_FILE
    return json.loads(path.read_text()) if path.exists() else {}


def _compute_directory_digest(target: Path) -> str:
    """Identifies the bars of a Qlib directory; adding a user's field leaves it unchanged."""
    path = target / STATE_FILE
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""


def is_last_converted_to(root: Path, target: Path) -> bool:
    return _read_conversion_record(root).get("directory") == _compute_directory_digest(target)


class Store:
    """Rows are written before their ledger entry, so a kill in between only repeats a request."""

    def __init__(self, root: Path, ledger: sqlite3.Connection) -> None:
        self.root, self._ledger = root, ledger
        ledger.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; CREATE TABLE IF NOT EXISTS fetched "
            "(kind TEXT, name TEXT, value TEXT, PRIMARY KEY (kind, name)) WITHOUT ROWID"
        )

    def save_settings(self, settings: dict[str, Any]) -> None:
        if settings != read_settings(self.root):
            _write_atomically(
                self.root / STORE_FILE, json.dumps({"format": STORE_FORMAT, **settings}, indent=1).encode()
            )

    def read_ledger(self, kind: str) -> dict[str, str]:
        return dict(self._ledger.execute("SELECT name, value FROM fetched WHERE kind = ?", [kind]))

    def write_ledger(self, kind: str, values: dict[str, str]) -> None:
        with self._ledger:
            self._ledger.executemany(
                "REPLACE INTO fetched VALUES (?, ?, ?)", ((kind, *item) for item in values.items())
            )

    def read(self, name: str) -> pl.DataFrame:
        path = self.root / f"{name}.parquet"
        return pl.read_parquet(path, glob=False) if path.exists() else pl.DataFrame()

    def list_codes(self, directory: str) -> set[str]:
        paths = list((self.root / directory).glob("[!.]*.parquet"))
        return set(pl.read_parquet(paths, columns=["code"], glob=False)["code"].unique()) if paths else set()

    def add(self, name: str, rows: pl.DataFrame, key: list[str]) -> None:
        """New rows replace stored ones with the same key."""
        if rows.height:
            numbers = pl.col([column for column in rows.columns if get_canonical_name(column)])
            rows = rows.with_columns(pl.col(pl.String).replace("", None)).with_columns(numbers.cast(pl.Float64))
            stored = self.read(name)
            rows = pl.concat([stored, rows], how="diagonal").unique(key, keep="last").sort(key)
            if not rows.equals(stored):
                _write_atomically(self.root / f"{name}.parquet", rows)


@contextmanager
def open_store(root: Path) -> Iterator[Store]:
    if root.exists() and not read_settings(root) and (root.is_file() or any(root.glob("[!.]*"))):
        raise InputError(f"{root} exists and is not a qlib_film store, so it is left alone. Choose another directory.")
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another command is writing {root}. Wait for it to finish.") from None
    with lock, closing(sqlite3.connect(root / ".ledger.db")) as ledger:
        yield Store(root, ledger)
