"""Find the header of delimited text, below any title lines, and split the rows under it."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import polars as pl

MAX_TITLE_LINES = 30
SEPARATORS = ",\t;| "
_HEAD_BYTES = 1 << 16

T = TypeVar("T")


def split_line(line: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each separator that splits `line`, with the cells that it gives."""
    for separator in SEPARATORS:
        cells = line.split() if separator == " " else next(csv.reader([line], delimiter=separator), [])
        if len(cells) > 1:
            yield separator, cells


def find_header(text: bytes, parse_header: Callable[[str], T | None]) -> tuple[T, bytes, bytes] | None:
    """The first line that `parse_header` accepts: its result, the text above it, and the text from that line on."""
    head = text[:_HEAD_BYTES]
    if b"\r" in head and b"\n" not in head:
        text = text.replace(b"\r", b"\n")
    start = 0
    for _ in range(MAX_TITLE_LINES):
        stop = text.find(b"\n", start, start + _HEAD_BYTES) + 1 or min(len(text), start + _HEAD_BYTES)
        line = text[start:stop].decode(errors="replace").strip("\r\n")
        if "\r" not in line and (header := parse_header(line)):
            return header, text[:start], text[start:]
        start = stop
    return None


def read_rows(
    bodies: Sequence[bytes], separator: str, schema: Mapping[str, type[pl.DataType]], names: Sequence[str]
) -> pl.DataFrame:
    """Parse the columns `names` from rows without a header; `schema` lists every column."""
    if separator == " ":
        bodies = [b"\n".join(b" ".join(line.split()) for line in body.split(b"\n")) for body in bodies]
    # A header is prepended so that a blank or short first row cannot set the width.
    source = io.BytesIO(b"\n".join([separator.join(schema).encode(), *bodies]))
    return pl.read_csv(source, schema=dict(schema), separator=separator).select(names)
