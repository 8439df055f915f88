"""Every input table but the bars. A Qlib directory keeps them, so that an append can extend what they give."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from qlib_film.data import tables as schemas
from qlib_film.data.bar_buffer import OPENING_DAYS
from qlib_film.data.members import collect_member_lists, collect_weights
from qlib_film.data.reports import clean_reports
from qlib_film.data.source import Source
from qlib_film.data.user_fields import USER_FIELDS_DIRECTORY, collect_user_fields
from qlib_film.market.reader import STATE_DIRECTORY

FIELD_PREFIX = "field:"
"""Starts the name of a user field's table."""
Tables = dict[str, pl.DataFrame]

_TABLES_DIRECTORY = f"{STATE_DIRECTORY}/tables"
_KEYS = {table.name: ["code", *table.dates] for table in schemas.REPORTS} | {
    "calendar": ["calendar_date"],
    "securities": ["code"],
    "industry": ["code", "update_date"],
    "name_history": ["code", "start"],
}
# New rows replace a whole member list or snapshot, not single members.
_GROUP_KEYS = {"spans": ["pool"], "snapshots": ["pool", "date"], "weights": ["pool", "date"]}
_COLUMN_ORDER = {table.name: table.columns for table in (*schemas.REPORTS, schemas.SECURITIES)}


def collect_tables(source: Source) -> Tables:
    """Clean the tables that `source` has read."""
    parts, log = source.parts, source.quality_log
    for part in parts.pop(schemas.SPANS, []):
        is_history = "name" in part.rows.columns and any(word in part.name.lower() for word in ("name", "曾用名"))
        parts[schemas.NAME_HISTORY if is_history else schemas.SPANS].append(part)
    tables = {
        "spans": collect_member_lists(parts[schemas.SPANS], ["code", "start", "end"]),
        "snapshots": collect_member_lists(parts[schemas.SNAPSHOTS], ["code", pl.col("update_date").alias("date")]),
        "weights": collect_weights(parts[schemas.WEIGHTS] + parts[schemas.CONSTITUENTS], log),
        "openings": source.bars.get_openings(),
    }
    for table in schemas.REPORTS:
        if (rows := source.take_table(table)) is not None:
            tables[table.name] = clean_reports(rows, table, source.files, log)
    for table in (schemas.CALENDAR, schemas.SECURITIES, schemas.INDUSTRY, schemas.NAME_HISTORY):
        if (rows := source.take_table(table)) is not None:
            tables[table.name] = _clean_keyed_table(rows, table)
    fields = collect_user_fields(parts.pop(schemas.DAILY_VALUES, []), log)
    tables |= {FIELD_PREFIX + name: rows for name, rows in fields.items()}
    return {name: rows for name, rows in tables.items() if rows is not None and rows.height}


def _clean_keyed_table(rows: pl.DataFrame, table: schemas.TableSchema) -> pl.DataFrame:
    key = _KEYS[table.name]
    values = [name for name in table.columns if name in rows.columns and name not in key]
    if table is schemas.INDUSTRY:
        name = pl.col("industry").str.normalize("NFKC").str.replace_all(r"\s+", "")
        rows = rows.with_columns(name).filter(pl.col("industry") != "")
    return rows.drop_nulls(key).group_by(key).agg(pl.col(values).max())


def merge_tables(old: Tables, new: Tables) -> tuple[Tables, Tables]:
    """The merged tables, in a canonical order, and the rows of `new` that changed each of them."""
    merged, changes = dict(old), {}
    for name, rows in new.items():
        merged[name] = _merge_table(name, old.get(name), rows)
        if name not in old or merged[name].columns != old[name].columns:
            changes[name] = merged[name]
        elif not merged[name].equals(old[name]):
            changes[name] = merged[name].join(old[name], merged[name].columns, "anti", nulls_equal=True)
    return merged, changes


def _merge_table(name: str, old: pl.DataFrame | None, new: pl.DataFrame) -> pl.DataFrame:
    key = _GROUP_KEYS.get(name) or _KEYS.get(name, ["code", "date"])
    rows = new
    if old is not None and name == "openings":
        rows = pl.concat([old, new]).unique(key, keep="first").sort(key)
        rows = rows.group_by("code", maintain_order=True).head(OPENING_DAYS)
    elif old is not None and name in _KEYS:
        # A null in the new rows keeps the stored value, as one filing's columns may come in several files.
        rows = pl.concat([old, new.clear()], how="diagonal").update(new, on=key, how="full")
    elif old is not None:
        rows = pl.concat([old.join(new, key, "anti"), new])
    columns = [column for column in _COLUMN_ORDER.get(name, rows.columns) if column in rows.columns]
    return rows.select(columns).sort(columns if name in _GROUP_KEYS else key)


def load_tables(root: Path, *, user_fields_only: bool = False) -> Tables:
    paths = {FIELD_PREFIX + path.stem: path for path in sorted((root / USER_FIELDS_DIRECTORY).glob("*.parquet"))}
    if not user_fields_only:
        paths |= {path.stem: path for path in (root / _TABLES_DIRECTORY).glob("*.parquet")}
    return {name: pl.read_parquet(path, glob=False) for name, path in paths.items()}


def serialise_tables(tables: Tables) -> Iterator[tuple[str, bytes]]:
    """Yield each table's path within the Qlib directory, and its content."""
    for name, rows in tables.items():
        stream = io.BytesIO()
        rows.rechunk().write_parquet(stream, compression="lz4", statistics=False)
        directory = USER_FIELDS_DIRECTORY if name.startswith(FIELD_PREFIX) else _TABLES_DIRECTORY
        yield f"{directory}/{name.removeprefix(FIELD_PREFIX)}.parquet", stream.getvalue()


def get_delisting_dates(securities: pl.DataFrame | None) -> dict[int, np.datetime64 | None]:
    """By code id; None for a stock that the security list shows as listed."""
    if securities is None or "out_date" not in securities.columns:
        return {} if securities is None else dict.fromkeys(securities["code"])
    dates = securities["out_date"].to_numpy()
    return {code_id: None if np.isnat(date) else date for code_id, date in zip(securities["code"], dates, strict=True)}


def get_security_names(tables: Tables) -> dict[int, str]:
    """The latest name of each code id."""
    frames = (tables.get(name, pl.DataFrame()) for name in ("name_history", "securities"))
    rows = (frame.select("code", "name").drop_nulls().iter_rows() for frame in frames if "name" in frame.columns)
    return {code_id: name for pairs in rows for code_id, name in pairs if name}
