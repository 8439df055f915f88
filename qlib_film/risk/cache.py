"""A size-bounded directory of array files, shared by concurrent processes."""

import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from qlib_film.console import log_info

CACHE_VARIABLE = "QLIB_FILM_CACHE"
DEFAULT_CACHE_DIRECTORY = "~/.qlib/qlib_film/cache"
MAX_CACHE_BYTES = 2 << 30


class ArrayCache:
    """The entries whose file names start with `key`. A failure to write costs only the time to compute them again."""

    def __init__(self, key: str) -> None:
        self.directory = Path(os.environ.get(CACHE_VARIABLE) or DEFAULT_CACHE_DIRECTORY).expanduser() / "risk"
        self._key, self._is_writable = key, True

    def _get_path(self, name: str) -> Path:
        return self.directory / f"{self._key}-{name}"

    def load(self, name: str) -> dict[str, np.ndarray] | None:
        """Return None if the entry is absent or corrupt."""
        path = self._get_path(f"{name}.npz")
        with suppress(OSError):
            os.utime(path)
        with suppress(OSError, EOFError, ValueError, zipfile.BadZipFile), path.open("rb") as file:
            return dict(np.load(file))
        return None

    def save(self, name: str, arrays: dict[str, Any]) -> None:
        """Replace the entry atomically, then evict the least recently used files above MAX_CACHE_BYTES."""
        if not self._is_writable:
            return
        temporary_path = self._get_path(f"{uuid.uuid4().hex}.tmp")
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                np.savez(file, **arrays)
            temporary_path.replace(self._get_path(f"{name}.npz"))
            self._evict()
        except OSError as error:
            self._is_writable = False
            log_info(f"The risk model is not cached ({error}). Set {CACHE_VARIABLE} to a writable directory.")
        finally:
            with suppress(OSError):
                temporary_path.unlink()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Wait for other processes that compute entries of this key. The lock only avoids duplicate work."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(FileLock(self._get_path("build.lock")))
            yield

    def _evict(self) -> None:
        files = []
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = 0
        for _, size, path in sorted(files, reverse=True):
            total_bytes += size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink(missing_ok=True)
