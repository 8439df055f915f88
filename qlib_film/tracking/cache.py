"""Checkpoints of unfinished runs and fitted walk-forward windows, in a directory beside the recorder."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from qlib.workflow.recorder import Recorder

from qlib_film.qlib_adapter import get_active_recorder
from qlib_film.tracking.fingerprint import TRAINING_TAG, compute_digest
from qlib_film.tracking.store_uri import get_database_path

CACHE_NAME = ".qlib_film"
MAX_UNUSED_DAYS = 90
_checkpoint_directory: ContextVar[Path | None] = ContextVar("checkpoint_directory", default=None)


def get_cache_directory(recorder: Recorder) -> Path:
    """Return the cache directory: beside a SQLite store, and otherwise in the working directory."""
    database = get_database_path(recorder.uri)
    directory = (database.parent if database else Path.cwd()) / CACHE_NAME
    directory.mkdir(exist_ok=True)
    (directory / ".gitignore").write_text("*\n")
    return directory


def _get_run_directory(recorder: Recorder | None) -> Path | None:
    training_key = recorder and recorder.list_tags().get(TRAINING_TAG)
    return get_cache_directory(recorder) / "checkpoints" / training_key if training_key else None


def get_checkpoint_directory() -> Path | None:
    """Return the active run's checkpoint directory, which its task, code and data version determine, or None."""
    directory = _checkpoint_directory.get() or _get_run_directory(get_active_recorder())
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_checkpoint_path(*key: Any) -> Path | None:
    """Return the checkpoint file of one fit in the active run, or None outside a run.

    `key` distinguishes the fits of one run, such as a Blend's members.
    """
    directory = get_checkpoint_directory()
    return directory / f"{compute_digest(key)}.pt" if directory else None


@contextmanager
def use_checkpoint_directory(directory: Path | None) -> Iterator[None]:
    """Override the checkpoint directory, as a walk-forward window does, also in a process without a run."""
    token = _checkpoint_directory.set(directory)
    try:
        yield
    finally:
        _checkpoint_directory.reset(token)


def clean_cache(recorder: Recorder) -> None:
    """Delete the checkpoints of a finished run, and any entry that was unused for MAX_UNUSED_DAYS."""
    if directory := _get_run_directory(recorder):
        shutil.rmtree(directory, ignore_errors=True)
    cutoff, cache = time.time() - MAX_UNUSED_DAYS * 86_400, get_cache_directory(recorder)
    for entry in [*cache.glob("checkpoints/*"), *cache.glob("windows/*")]:
        # Another run may be cleaning the same directory.
        with suppress(FileNotFoundError):
            if entry.stat().st_mtime < cutoff:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
