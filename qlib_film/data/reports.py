"""Quarterly reports as daily series that show only what had been published."""

from pathlib import Path

import numpy as np
import polars as pl

from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.tables import TableSchema
from qlib_film.data.timelines import Timeline, apply_renames, find_days_after, make_timeline
from qlib_film.errors import InputError
from qlib_film.market.codes import decode_code

STALE_AFTER = "18mo"
TRAILING_YEAR = {"roe_avg": "roe_ttm", "net_profit": "net_profit_ttm"}


def clean_reports(
    rows: pl.DataFrame, table: TableSchema, files: list[Path], quality_log: DataQualityLog
) -> pl.DataFrame:
    """One row per filing, without infinite values or impossible publication dates."""
    is_dated = (pl.col("pub_date") > pl.col("stat_date")).fill_null(False)
    for code_id, period in rows.filter(~is_dated).select("code", "stat_date").iter_rows():
        kind = "reports left out, with no publication date after the period's end"
        quality_log.add(kind, f"{decode_code(code_id)} {period}")
    fields = [name for name in table.numbers if name in rows.columns]
    values, key = pl.col(fields), ["code", *table.dates]
    for row in rows.filter(is_dated, pl.any_horizontal(values.is_infinite())).iter_rows(named=True):
        names = " ".join(name for name in fields if row[name] in (np.inf, -np.inf))
        quality_log.add(
            "reports with an infinite value, taken as missing", f"{decode_code(row['code'])} {row['stat_date']} {names}"
        )
    rows = rows.filter(is_dated).with_columns(pl.when(values.is_finite()).then(values))
    is_duplicate = rows.select(key).is_duplicated()
    differs = pl.any_horizontal(values.max() - values.min() > 1e-6 * (values.abs().max() + 1))
    merged = rows.filter(is_duplicate).group_by(key).agg(values.max(), pl.col("file").unique(), differs=differs)
    for row in merged.filter("differs").sort("code", "stat_date").iter_rows(named=True):
        raise InputError(
            f"Conflicting duplicate rows for {decode_code(row['code'])}'s {table.name} report of {row['stat_date']}, "
            f"published {row['pub_date']}, in {' and '.join(str(files[index]) for index in sorted(row['file']))}. "
            "Keep one of them."
        )
    return pl.concat([rows.filter(~is_duplicate).select(*key, *fields), merged.select(*key, *fields)])


def drop_superseded_reports(rows: pl.DataFrame, code_ids: np.ndarray, date: np.datetime64) -> pl.DataFrame:
    """Drop the reports of `code_ids` that affect no day after `date`, not even through a trailing year."""
    period = pl.col("stat_date")
    latest = period.filter(pl.col("pub_date") <= date.item()).max().over("code")
    is_superseded = pl.col("code").is_in(code_ids.tolist()) & (period < latest - pl.duration(days=370))
    return rows.filter(~is_superseded.fill_null(False))


def build_report_timeline(
    rows: pl.DataFrame, table: TableSchema, renamed: dict[int, int], days: np.ndarray
) -> Timeline:
    """A report comes out after the close, so it shows from the next trading day. The period never goes back."""
    rows = _add_trailing_year(apply_renames(rows, renamed, list(table.dates)))
    rows = rows.filter(pl.col("stat_date") == pl.col("stat_date").cum_max().over("code"))
    fields = [name for name in rows.columns if name not in ("code", *table.dates)]
    published = rows["pub_date"]
    return make_timeline(
        rows, fields, find_days_after(days, published), find_days_after(days, published.dt.offset_by(STALE_AFTER))
    )


def _add_trailing_year(rows: pl.DataFrame) -> pl.DataFrame:
    """Year to date, plus the last full year, less the same part of that year, each as known at publication."""
    fields = [name for name in TRAILING_YEAR if name in rows.columns]
    if not fields:
        return rows
    period = pl.col("stat_date")
    joined = rows.sort("pub_date", maintain_order=True)
    known = joined.select("code", "pub_date", *fields, period="stat_date")
    earlier_periods = {"_year": pl.date(period.dt.year() - 1, 12, 31), "_part": period.dt.offset_by("-1y")}
    for suffix, earlier_period in earlier_periods.items():
        joined = joined.with_columns(period=earlier_period).join_asof(
            known, on="pub_date", by=["code", "period"], suffix=suffix, check_sortedness=False
        )
    trailing = {
        TRAILING_YEAR[name]: pl.col(name)
        + pl.when(period.dt.month() == 12).then(0).otherwise(pl.col(f"{name}_year") - pl.col(f"{name}_part"))
        for name in fields
    }
    return joined.select(*rows.columns, **trailing).sort("code", "pub_date", "stat_date")
