"""Index pools and weights, from Qlib's instrument lists, membership snapshots and weight tables."""

import re

import numpy as np
import polars as pl

from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.source import TablePart
from qlib_film.data.timelines import apply_renames
from qlib_film.errors import InputError
from qlib_film.market.codes import decode_code

INDEX_NAMES = {"hs300": "csi300", "zz500": "csi500", "sz50": "sse50"}
"""The pool of each index that BaoStock serves."""
_POOL_SPELLINGS = {
    "csi300": "000300 399300 hs300 沪深300",
    "csi500": "000905 399905 zz500 中证500",
    "csi800": "000906 399906 zz800 中证800",
    "csi1000": "000852 399852 zz1000 中证1000",
    "csi2000": "932000 zz2000 中证2000",
    "csi100": "000903 399903 zz100 中证100",
    "sse50": "000016 sz50 上证50",
    "star50": "000688 科创50",
    "chinext": "399006 创业板指",
}
_POOL_BY_SPELLING = {spelling: pool for pool, text in _POOL_SPELLINGS.items() for spelling in text.split()}
_POOL_SPELLING = re.compile(rf"(?<!\d)({'|'.join(_POOL_BY_SPELLING)})(?!\d)")
_WEIGHT_SUM_TOLERANCE = 0.05


def _make_pool_name(part: TablePart, suffix: str = "$^") -> str:
    """hs300_stocks.csv and hs300/2020-01-06.csv both give csi300. `suffix` is a pattern to drop from the name."""
    directory_name = part.path.parent.name
    for text in (part.name, directory_name):
        if known := _POOL_SPELLING.search(text.lower()):
            return _POOL_BY_SPELLING[known[1]]
    stem = re.sub(rf"\d{{4}}-?\d\d-?\d\d|{suffix}", "", part.name.partition(".")[0].lower())
    return re.sub(r"\W+", "_", stem.strip("_- ") or directory_name).lower()


def _convert_index_code(text: str) -> str:
    number = re.search(r"\d+", text)
    return _POOL_BY_SPELLING.get(number[0].zfill(6) if number else "") or "index_" + re.sub(r"\W+", "_", text.lower())


def collect_member_lists(parts: list[TablePart], columns: list[str | pl.Expr]) -> pl.DataFrame | None:
    """The distinct rows of `columns`, after a `pool` column named for each file."""
    frames = [part.rows.select(pl.lit(_make_pool_name(part)).alias("pool"), *columns) for part in parts]
    return pl.concat(frames).drop_nulls(frames[0].columns[:3]).unique() if frames else None


def collect_weights(parts: list[TablePart], quality_log: DataQualityLog) -> pl.DataFrame | None:
    """Rows of pool, code, date and weight as a fraction; the weight is null where only membership is known."""
    frames = []
    for part in parts:
        pool = pl.lit(_make_pool_name(part, r"_?(close)?weights?"))
        if "index_code" in part.rows.columns:
            pools = {text: _convert_index_code(text) for text in part.rows["index_code"].drop_nulls().unique()}
            pool = pl.col("index_code").replace_strict(pools, default=pool, return_dtype=pl.String)
        weight = pl.col("weight").fill_nan(None) if "weight" in part.rows.columns else pl.lit(None, pl.Float64)
        frames.append(part.rows.select(pool.alias("pool"), "code", "date", weight.alias("weight")).drop_nulls("date"))
    if not frames:
        return None
    weight, snapshot = pl.col("weight"), ["pool", "date"]
    rows = pl.concat(frames).group_by(*snapshot, "code").agg(weight.max(), spread=weight.max() - weight.min())
    for pool_name, date, code_id, *_ in rows.filter((pl.col("spread") > 0.011) | (weight < 0)).sort("date").iter_rows():
        raise InputError(
            f"{decode_code(code_id)} has a negative weight, or two weights, in {pool_name} on {date}. Keep one "
            "row, with a weight from 0."
        )
    total = weight.sum().over(snapshot)
    rows = rows.with_columns(
        pl.when((total - 1).abs() < _WEIGHT_SUM_TOLERANCE)
        .then(weight)
        .when((total / 100 - 1).abs() < _WEIGHT_SUM_TOLERANCE)
        .then(weight / 100)
        .round(10),
        is_incomplete=total > 0,
    ).with_columns(pl.col("is_incomplete") & (weight.count().over(snapshot) == 0))
    for pool_name, date in rows.filter("is_incomplete").select(snapshot).unique().sort(snapshot).iter_rows():
        quality_log.add("weight snapshots left out, as they do not sum to 100%", f"{pool_name} {date}")
    # A truncated snapshot would also truncate the pool, so it gives members only if the pool has no other.
    is_kept = ~pl.col("is_incomplete") | pl.col("is_incomplete").all().over("pool")
    return rows.filter(is_kept).select("pool", "code", "date", "weight")


def format_weights(weights: pl.DataFrame | None, renamed: dict[int, int]) -> dict[str, pl.DataFrame]:
    """Each pool's rows of date, code and weight."""
    if weights is None:
        return {}
    rows = apply_renames(weights.drop_nulls("weight"), renamed, ["pool", "date"]).sort("pool", "date", "code")
    rows = rows.select("pool", "date", decode_code_column(rows["code"]), "weight")
    return {str(key[0]): part for key, part in rows.partition_by("pool", as_dict=True, include_key=False).items()}


def decode_code_column(code_ids: pl.Series) -> pl.Series:
    distinct = code_ids.unique()
    return code_ids.replace_strict(distinct, list(map(decode_code, distinct)), return_dtype=pl.String)


def _convert_snapshots_to_spans(rows: pl.DataFrame) -> pl.DataFrame:
    """A snapshot holds from its date until the pool's next one."""
    dates = rows.select("pool", "date").unique().sort("pool", "date")
    periods = dates.with_columns(end=pl.col("date").shift(-1).over("pool").dt.offset_by("-1d"))
    return rows.join(periods, on=["pool", "date"]).select("pool", "code", start="date", end="end")


def build_index_pools(
    tables: dict[str, pl.DataFrame],
    days: np.ndarray,
    listed: pl.DataFrame,
    renamed: dict[int, int],
    log: DataQualityLog,
    last_old_day: int,
) -> dict[str, pl.DataFrame]:
    """Each index's spans (code, first, last), cut to the spans in `listed`. A member list overrides weights.

    Members without bars, and pools that ended, up to `last_old_day` were logged before an append and are not repeated.
    """
    frames = [tables["spans"]] if "spans" in tables else []
    frames += [_convert_snapshots_to_spans(tables["snapshots"])] if "snapshots" in tables else []
    if "weights" in tables:
        listed_pools = [name for frame in frames for name in frame["pool"].unique()]
        frames.append(_convert_snapshots_to_spans(tables["weights"].filter(~pl.col("pool").is_in(listed_pools))))
    if not frames:
        return {}
    rows = pl.concat(frames).with_columns(pl.col("code").replace(renamed), pl.col("end").fill_null(days[-1].item()))
    rows = rows.with_columns(
        start=np.searchsorted(days, rows["start"].to_numpy()),
        end=np.searchsorted(days, rows["end"].to_numpy(), side="right") - 1,
    )
    names = rows["pool"].unique().sort()
    rows = rows.filter(pl.col("start") <= pl.col("end"))
    unlisted = rows.filter(pl.col("start") > last_old_day).join(listed, "code", "anti")
    for name, code_id in unlisted.select("pool", "code").unique().sort("pool", "code").rows():
        log.add("index members left out, as they have no bars", f"{decode_code(code_id)} in {name}")
    rows = rows.join(listed, "code").select(
        "pool", "code", first=pl.max_horizontal("start", "first"), last=pl.min_horizontal("end", "last")
    )
    rows = rows.filter(pl.col("first") <= pl.col("last")).sort("pool", "code", "first")
    starts_span = (pl.col("first") > pl.col("last").cum_max().shift().over("pool", "code") + 1).fill_null(True)
    spans = rows.group_by(starts_span.cum_sum().alias("span"), maintain_order=True).agg(
        pl.col("pool", "code", "first").first(), pl.col("last").max()
    )
    pools = {}
    for name in names:
        pool = spans.filter(pool=name).select("code", "first", "last")
        if pool.is_empty():
            log.add("pools skipped, as no member has bars on the dates of the list", name)
            continue
        pools[name] = pool
        if last_old_day <= (last_day := pool["last"].to_numpy().max()) < len(days) - 1:
            log.add("pools that end before the last day", f"{name} on {days[last_day]}")
    return pools
