"""Unpack and decode one file: text, compressed text, a zip archive, a workbook or Parquet."""

import bz2
import codecs
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import fastexcel
import polars as pl

from qlib_film.errors import InputError

MAX_FILE_BYTES = 4 << 30
BLOCK_BYTES = 32 << 20

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SUFFIXES = {*_TEXT_SUFFIXES, *_WORKBOOK_SUFFIXES, *_OPENERS, ".zip", ".parquet"}
_READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, fastexcel.FastExcelError)


class Content(NamedTuple):
    name: str
    """The name of the file, archive member or sheet; it may contain a code or an index's name."""
    data: Iterator[bytes] | pl.DataFrame
    """Text comes as UTF-8 blocks that end at a line break."""


@contextmanager
def name_file_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (*_READ_ERRORS, pl.exceptions.PolarsError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read ({reason}). Save it again, or move it away.") from None


def read_contents(path: Path) -> Iterator[Content]:
    """Yield each sheet, archive member or text of `path`; nothing for an unknown suffix."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        return
    _require_size(path.stat().st_size)
    if suffix == ".parquet":
        yield Content(path.name, pl.read_parquet(path, glob=False))
    elif suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            _require_size(sum(member.file_size for member in archive.infolist()))
            for member in map(Path, archive.namelist()):
                if member.suffix.lower() in _TEXT_SUFFIXES and not member.name.startswith("."):
                    yield Content(member.name, _read_blocks(partial(archive.open, member.as_posix())))
    elif suffix in _OPENERS:
        open_stream = partial(_OPENERS[suffix], path, "rb")
        _require_unpacked_size(open_stream)
        yield Content(path.name, _read_blocks(open_stream))
    # Brokers save tab-separated text as .xls, and users rename .xlsx to .xls.
    elif suffix in _WORKBOOK_SUFFIXES and (content := path.read_bytes()).startswith(_WORKBOOK_SIGNATURES):
        book = fastexcel.read_excel(content)
        for sheet in book.sheet_names:
            cells = book.load_sheet(sheet, header_row=None, dtypes="string").to_polars()
            yield Content(f"{sheet} {path.name}", iter([cells.write_csv(include_header=False).encode()]))
    else:
        yield Content(path.name, _read_blocks(lambda: path.open("rb")))


def _require_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"it holds more than {MAX_FILE_BYTES >> 30} GiB. Split it by year or by stock.")


def _require_unpacked_size(open_stream: Callable[[], IO[bytes]]) -> None:
    """Count the unpacked bytes without keeping them; gzip records the size only modulo 4 GiB."""
    byte_count = 0
    with open_stream() as stream:
        while block := stream.read(1 << 20):
            byte_count += len(block)
            _require_size(byte_count)


def _read_blocks(open_stream: Callable[[], IO[bytes]]) -> Iterator[bytes]:
    with open_stream() as stream:
        while block := stream.read(BLOCK_BYTES):
            # UTF-16 cannot be split at a newline byte.
            is_wide = block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            block += stream.read() if is_wide else stream.readline(BLOCK_BYTES)
            yield block if block.isascii() else _transcode(block)


def _transcode(block: bytes) -> bytes:
    from bs4.dammit import UnicodeDammit  # Imported here, as most files are ASCII.

    return (UnicodeDammit(block, user_encodings=["utf-8", "gb18030"]).unicode_markup or "").encode()
