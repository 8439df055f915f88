"""Change a Qlib directory so that a kill at any moment leaves the old version or the new one.

A conversion is staged beside the target and swapped in. An append extends the series in place, where days beyond the
calendar are invisible, and commits by replacing the calendar. An append that also changes earlier days is staged as a
tree of hard links.
"""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qlib_film.data.pools import BENCHMARK
from qlib_film.data.series import get_series_path, read_series
from qlib_film.errors import InputError
from qlib_film.market.reader import (
    CALENDAR_FILE,
    GENERATION_FILE,
    MANIFEST,
    PENDING_MANIFEST,
    STATE_DIRECTORY,
    WEIGHTS_DIRECTORY,
    QlibDataReader,
)

_PENDING_DIRECTORY = f"{STATE_DIRECTORY}/pending"
_UNDO_FILE = f"{STATE_DIRECTORY}/undo.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def require_replaceable(target: Path) -> None:
    if target.exists() and not (target / MANIFEST).is_file() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target} exists and qlib_film did not write it, so it is left alone. Choose another --to.")


def replace_file(path: str | Path, content: bytes) -> None:
    """Atomic, and safe for a file that is a hard link."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_bytes(content)
    draft.replace(path)


class Transaction:
    """Series are written under `root`; every other file goes through `add_file`."""

    def __init__(self, target: Path) -> None:
        self.target = self.root = target
        self.previous = QlibDataReader(target) if (target / MANIFEST).exists() else None
        self._staging_directory, self._backup_directory = (_get_sibling(target, name) for name in ("new", "old"))

    @property
    def is_staged(self) -> bool:
        return self.root != self.target

    def begin_conversion(self) -> None:
        self.root = self._staging_directory
        for name in ("features", STATE_DIRECTORY):
            (self.root / name).mkdir(parents=True)

    def begin_append(self, last_days: dict[str, int | None], fields: list[str]) -> None:
        """Record how to undo the append: the day on which each code's series end, or None for a new code."""
        assert self.previous
        last_days = last_days | {BENCHMARK: len(self.previous.days) - 1}
        replace_file(self.target / _UNDO_FILE, json.dumps({"last_days": last_days, "fields": fields}).encode())

    def stage_history_change(self) -> None:
        """Call before changing a value on a published day. `root` then points at a private tree."""
        if not self.is_staged:
            shutil.copytree(self.target, self._staging_directory, symlinks=True, copy_function=_link_or_copy)
            self.root = self._staging_directory

    def add_file(self, relative_path: str, content: bytes) -> None:
        replace_file(self.root / _PENDING_DIRECTORY / relative_path, content)

    def finish(self, manifest: dict[str, Any]) -> None:
        """Complete `root`. For an append in place, this commits."""
        replace_file(self.root / PENDING_MANIFEST, (json.dumps(manifest, indent=1) + "\n").encode())
        _roll_forward(self.root)

    def publish(self) -> None:
        if self.is_staged:
            replace_file(self.root / GENERATION_FILE, b"")
            _swap_directories(self.root, self.target, self._backup_directory)


@contextmanager
def open_transaction(target: Path) -> Iterator[Transaction]:
    """Lock `target`, and repair what an interrupted command left, on entry and on exit."""
    require_replaceable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(_get_sibling(target, "lock"), timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another command is writing {target}. Wait for it to finish.") from None
    with lock:
        _recover(target)
        try:
            yield Transaction(target)
        finally:
            _recover(target)


def _get_sibling(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.{suffix}")


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _recover(target: Path) -> None:
    backup = _get_sibling(target, "old")
    if backup.exists() and not target.exists():
        backup.rename(target)
    for leftover in (_get_sibling(target, "new"), backup):
        shutil.rmtree(leftover, ignore_errors=True)
    if (target / PENDING_MANIFEST).exists():
        _roll_forward(target)
    elif (target / _UNDO_FILE).exists():
        _roll_back(target)


def _roll_forward(root: Path) -> None:
    """Move the pending files into place. Those moved before the calendar agree with the old ones on the old days."""

    def get_order(relative_path: Path) -> int:
        if relative_path == Path(CALENDAR_FILE):
            return 1
        return 0 if relative_path.parts[0] in ("calendars", "instruments", WEIGHTS_DIRECTORY) else 2

    pending = root / _PENDING_DIRECTORY
    for name in sorted((path.relative_to(pending) for path in pending.rglob("*") if path.is_file()), key=get_order):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (pending / name).replace(root / name)
    shutil.rmtree(pending, ignore_errors=True)
    (root / _UNDO_FILE).unlink(missing_ok=True)
    (root / PENDING_MANIFEST).replace(root / MANIFEST)


def _roll_back(root: Path) -> None:
    undo = json.loads((root / _UNDO_FILE).read_text())
    for code, last_day in undo["last_days"].items():
        paths = [get_series_path(root, code, name) for name in undo["fields"]]
        size = last_day is not None and 4 * (last_day - read_series(get_series_path(root, code, "close"))[0] + 2)
        for path in map(Path, paths):
            with suppress(FileNotFoundError):
                if not size:
                    path.unlink()
                elif path.stat().st_size > size:
                    os.truncate(path, size)
        with suppress(OSError):
            Path(get_series_path(root, code)).rmdir()  # Succeeds only for a new code's empty directory.
    shutil.rmtree(root / _PENDING_DIRECTORY, ignore_errors=True)
    (root / _UNDO_FILE).unlink()


def _swap_directories(new: Path, target: Path, backup: Path) -> None:
    """Afterwards the old version, if any, is in `new` or `backup`."""
    if not target.exists():
        new.rename(target)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if exchange and exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    # Without an atomic exchange, the next command repairs a kill between these renames.
    target.rename(backup)
    new.rename(target)
