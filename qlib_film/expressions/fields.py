"""Read fields for a block of stocks. A `close` file's extent gives the days on which its stock exists."""

import os
from dataclasses import dataclass

import numpy as np

from qlib_film.expressions.kernels import copy_series, find_lookback_start
from qlib_film.market.reader import SERIES_SUFFIX, QlibDataReader

_EMPTY_FILE = bytes(4)
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


@dataclass(frozen=True)
class FieldBlock:
    """Files joined end to end: stock i has `words[offsets[i]:offsets[i + 1]]`, its first day and then its values."""

    words: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_files(cls, contents: list[bytes]) -> "FieldBlock":
        return cls(np.frombuffer(b"".join(contents), "<f4"), np.cumsum([0, *map(len, contents)]) // 4)

    def get_extents(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each stock's first day, and the day after its last."""
        starts = self.words[self.offsets[:-1]].astype(np.int64)
        return starts, starts + np.diff(self.offsets) - 1

    def build_extent_mask(self, start: int, stop: int) -> np.ndarray:
        """Return (stocks, days): whether the stock's file covers the day."""
        (starts, stops), days = self.get_extents(), np.arange(start, stop)
        return (starts[:, None] <= days) & (days < stops[:, None])

    def copy_to(self, out: np.ndarray, start: int) -> np.ndarray:
        """Fill and return `out`, float64 (stocks, days from `start`), with NaN where there is no value."""
        copy_series(self.words, self.offsets, start, out)
        return out

    def find_lookback_start(self, start: int, lookback: int) -> int:
        """Return the earliest day among each stock's last `lookback` known values before `start`."""
        return find_lookback_start(self.words, self.offsets, start, lookback)


def _read_file(path: str, size: int) -> bytes:
    """Use three system calls, half as many as `open`; one day of the whole market reads 100,000 files."""
    try:
        descriptor = os.open(path, _READ_FLAGS)
    except FileNotFoundError:
        return _EMPTY_FILE
    try:
        content = os.read(descriptor, size)
    finally:
        os.close(descriptor)
    return content[: len(content) // 4 * 4] or _EMPTY_FILE


class FieldReader:
    """Reads fields up to the day before `stop`. It keeps files in memory until `free_cache_bytes` is used up."""

    def __init__(self, reader: QlibDataReader, stop: int) -> None:
        self._reader, self._size = reader, 4 * stop + 4
        self._cache: dict[str, dict[str, bytes]] = {}
        self.free_cache_bytes = 0

    def read_block(self, codes: list[str], field: str) -> FieldBlock:
        cached, prefix = self._cache.setdefault(field, {}), f"{self._reader.root}/features/"
        suffix = f"/{field}{SERIES_SUFFIX}"
        unread = {code: _read_file(prefix + code.lower() + suffix, self._size) for code in codes if code not in cached}
        if unread:
            self._reader.require_unchanged(allow_append=True)
        if self.free_cache_bytes > 0:
            self.free_cache_bytes -= sum(map(len, unread.values()))
            cached |= unread
        return FieldBlock.from_files([unread.get(code) or cached[code] for code in codes])
