"""Write the pools, the index weights and the equal-weighted benchmark, once the series are written."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from qlib_film.data.members import build_index_pools, decode_code_column, format_weights
from qlib_film.data.plan import ConversionPlan
from qlib_film.data.pools import BENCHMARK, MARKET_POOLS, build_market_pools
from qlib_film.data.preserve import compute_digest, make_collision_error
from qlib_film.data.publish import Transaction, replace_file
from qlib_film.data.series import get_series_path, serialise_series
from qlib_film.data.side_tables import get_delisting_dates
from qlib_film.data.units import Columns
from qlib_film.market.reader import WEIGHTS_DIRECTORY


def write_pool_files(plan: ConversionPlan, stocks: np.ndarray, transaction: Transaction) -> dict[str, Any]:
    """Returns the manifest's entries for these files. `stocks` are the state records of the traded stocks."""
    days, log = plan.calendar.days, plan.quality_log
    last_old_day = len(plan.old_days) - 1
    delisting_dates = get_delisting_dates(plan.tables.get("securities"))
    pools, benchmark = build_market_pools(transaction.root, plan.calendar, stocks, delisting_dates, log, last_old_day)
    for name, spans in build_index_pools(plan.tables, days, pools["all"], plan.renamed, log, last_old_day).items():
        if name in MARKET_POOLS:
            log.add("member lists skipped, as the converter builds that pool itself", name)
        else:
            pools[name] = spans
    weights = format_weights(plan.tables.get("weights"), plan.renamed)

    files = _format_files(pools, weights, days)
    if plan.base:
        old_digests = plan.old_manifest["digests"]
        for path in files.keys() - old_digests.keys():
            if (plan.base.root / path).exists():
                raise make_collision_error(plan.base.root / path)
        if _changes_history(plan, plan.base.root, pools, benchmark) or files.keys() != old_digests.keys():
            transaction.stage_history_change()
        for path in old_digests.keys() - files.keys():
            (transaction.root / path).unlink(missing_ok=True)
    for name, values in benchmark.items():
        replace_file(get_series_path(transaction.root, BENCHMARK, name), serialise_series(0, values))
    for path, content in files.items():
        transaction.add_file(path, content)
    digests = {path: compute_digest(content) for path, content in files.items()}
    return {"pools": list(pools), "index_weights": list(weights), "digests": digests}


def _format_files(
    pools: dict[str, pl.DataFrame], weights: dict[str, pl.DataFrame], days: np.ndarray
) -> dict[str, bytes]:
    files = {}
    for name, spans in pools.items():
        dates = {column: days[spans[column].to_numpy()] for column in ("first", "last")}
        rows = pl.DataFrame({"code": decode_code_column(spans["code"])} | dates)
        files[f"instruments/{name}.txt"] = rows.write_csv(include_header=False, separator="\t").encode()
    return files | {f"{WEIGHTS_DIRECTORY}/{name}.csv": rows.write_csv().encode() for name, rows in weights.items()}


def _changes_history(plan: ConversionPlan, root: Path, pools: dict[str, pl.DataFrame], benchmark: Columns) -> bool:
    """Whether an append changes a pool, a weight or the benchmark on a day that `root` holds."""
    last_day, digests = len(plan.old_days) - 1, plan.old_manifest["digests"]
    clipped = {
        name: spans.filter(pl.col("first") <= last_day).with_columns(pl.col("last").clip(0, last_day))
        for name, spans in pools.items()
    }
    weight_changes = plan.changes.get("weights")
    old_benchmark = Path(get_series_path(root, BENCHMARK, "close")).read_bytes()
    return (
        any(
            compute_digest(text) != digests.get(path)
            for path, text in _format_files(clipped, {}, plan.old_days).items()
        )
        or not all((root / path).exists() for path in digests)
        or (weight_changes is not None and bool((weight_changes["date"] <= plan.old_days[-1].item()).any()))
        or not serialise_series(0, benchmark["close"]).startswith(old_benchmark)
    )
