"""Read and write Qlib's series files: the first day's calendar index, then one float32 a day."""

import os
import shutil
import zlib
from pathlib import Path

import numpy as np

from qlib_film.data.bars import Bars
from qlib_film.data.state import NO_DAY
from qlib_film.data.units import Columns
from qlib_film.market.codes import decode_code
from qlib_film.market.reader import SERIES_SUFFIX

_BINARY = getattr(os, "O_BINARY", 0)
_CREATE, _APPEND = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, os.O_WRONLY | os.O_APPEND | _BINARY
_NAN_BITS = np.float32(np.nan).view(np.uint32)


def get_series_path(root: Path, code: str, field: str = "") -> str:
    """Without `field`, the security's directory. A string, as Path objects double the time of 100,000 files."""
    return f"{root}/features/{code.lower()}/{field and field + SERIES_SUFFIX}"


def read_series(path: str | Path) -> tuple[int, np.ndarray]:
    """The first day's calendar index, and the values from that day on."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        content = np.frombuffer(file.readall(), "<f4")
    return int(content[0]) if len(content) else 0, content[1:]


def serialise_series(first_day: int, values: np.ndarray) -> bytes:
    return np.append(first_day, values).astype("<f4").tobytes()


def _write_file(path: str, flags: int, content: memoryview) -> None:
    """Three system calls, where `open` makes six."""
    descriptor = os.open(path, flags, 0o666)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
    finally:
        os.close(descriptor)


def unshare_file(path: str) -> None:
    """Replace a hard link with a copy, so that writing to it leaves the published directory unchanged."""
    shutil.copy(path, f"{path}.tmp")
    os.replace(f"{path}.tmp", path)  # noqa: PTH105


def write_rows(root: Path, bars: Bars, fields: Columns, last_days: np.ndarray, shared_day_count: int) -> None:
    """Extend each security's files, which end on `last_days`, with its rows in `bars`; days between are NaN.

    Files are hard links shared with a published directory of `shared_day_count` days.
    """
    days, is_new = bars["day"], last_days == NO_DAY
    # A new file has one leading slot for its header.
    origins = np.where(is_new, days[bars.starts] - 1, last_days + 1)
    bounds = np.append(0, np.cumsum(days[bars.ends] - origins + 1))
    slots = days + bars.repeat(bounds[:-1] - origins)
    block = np.full((len(fields), bounds[-1]), np.nan, "<f4")
    for row, values in zip(block, fields.values(), strict=True):
        row[slots] = values
    block[:, bounds[:-1][is_new]] = days[bars.starts[is_new]]
    contents = [(name + SERIES_SUFFIX, row.data.cast("B")) for name, row in zip(fields, block, strict=True)]
    changes_history = ~is_new & (days[bars.starts] < shared_day_count)
    for security, code_id in enumerate(bars.get_code_ids().tolist()):
        directory = get_series_path(root, decode_code(code_id))
        start, stop = (4 * bounds[security : security + 2]).tolist()
        flags = _CREATE if is_new[security] else _APPEND
        if is_new[security]:
            os.makedirs(directory, exist_ok=True)  # noqa: PTH103
        elif changes_history[security]:
            for file_name, _ in contents:
                unshare_file(directory + file_name)
        # A field without values is written too: Qlib cannot align a missing file with the other series.
        for file_name, content in contents:
            _write_file(directory + file_name, flags, content[start:stop])


def convert_to_stored(values: np.ndarray) -> np.ndarray:
    """Float32, with one bit pattern for every missing or infinite value."""
    stored = values.astype(np.float32)
    stored[~np.isfinite(stored)] = np.nan
    return stored


def compute_day_checksums(code_ids: np.ndarray, days: np.ndarray, fields: Columns, day_count: int) -> np.ndarray:
    """One uint32 per calendar day. It is a sum over values, in which NaN counts 0, so parts can be added or removed."""
    row_sums = np.zeros(len(days), np.uint32)
    for name, values in fields.items():
        bits = (values.view(np.uint32) ^ _NAN_BITS) * np.uint32(zlib.crc32(name.encode()) | 1)
        bits ^= bits >> 15
        row_sums += bits
    checksums = np.zeros(day_count, np.uint32)
    code_keys = (code_ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)).astype(np.uint32) | 1
    np.add.at(checksums, days, row_sums * code_keys)
    return checksums
