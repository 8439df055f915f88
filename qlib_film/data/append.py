"""Begin an append: refuse what it cannot do, and update the stored days that the new tables change."""

import os

import numpy as np
import polars as pl

from qlib_film.data import series
from qlib_film.data.batches import Totals
from qlib_film.data.plan import ConversionPlan
from qlib_film.data.preserve import make_collision_error
from qlib_film.data.publish import Transaction, replace_file
from qlib_film.data.state import NO_DAY, HistoryConflict, make_states
from qlib_film.data.timelines import Timeline, list_industries, make_timeline
from qlib_film.market.codes import decode_code


def begin_append(plan: ConversionPlan, transaction: Transaction, totals: Totals) -> None:
    """Start `transaction`, and set `totals` to those of the stored days."""
    extents = plan.source.bars.get_extents()
    _require_appendable(plan, dict(extents.select("code", "last").iter_rows()))
    extents = extents.filter(pl.Series(list(map(plan.is_converted, extents["code"])), dtype=pl.Boolean))
    states = make_states(extents["code"].to_numpy(), plan.old_states)
    new_fields = [name for name in plan.fields if name not in plan.old_fields]
    _require_free_paths(transaction, states["code"][states["last_traded_day"] == NO_DAY], plan.fields)
    _require_free_paths(transaction, plan.old_states["code"], new_fields)
    last_days = states[["code", "last_traded_day"]].tolist()
    transaction.begin_append({decode_code(i): None if day == NO_DAY else day for i, day in last_days}, plan.fields)

    firsts, lasts = (plan.calendar.days.view(np.int64).searchsorted(extents[name]) for name in ("first", "last"))
    first_new_days = np.maximum(firsts, states["last_row_day"] + 1)
    if ((first_new_days < len(plan.old_days)) & (first_new_days <= lasts)).any():
        transaction.stage_history_change()

    totals.value_counts.update(plan.old_manifest["value_counts"])
    totals.checksums[: len(plan.old_days)] = np.frombuffer(bytes.fromhex(plan.old_manifest["day_checksums"]), "<u4")
    if new_columns := [name for name in plan.bar_fields if name in new_fields]:
        no_rows = pl.DataFrame(schema={"code": pl.Int32} | dict.fromkeys(new_columns, pl.Float32))
        empty_timeline = make_timeline(no_rows, new_columns, np.array([], int))
        _rewrite_history(plan, empty_timeline, plan.old_states["code"], transaction, totals)
    for table, timeline in plan.timelines.items():
        if table in plan.changes:
            _rewrite_history(plan, timeline, _find_affected_codes(plan, table), transaction, totals)


def _require_appendable(plan: ConversionPlan, last_dates: dict[int, int]) -> None:
    """`last_dates` gives each code id's last date in the new files."""
    names = plan.changes.get("name_history")
    if names is not None and (names["start"] <= plan.old_days[-1].item()).any():
        raise HistoryConflict("the name history changes the ST status of stored days")
    for old, new in plan.renamed.items():
        if last_dates.get(old, 0) > max(last_dates.get(new, 0), plan.old_days[-1].astype(int)):
            raise HistoryConflict(f"{decode_code(old)} has later bars than {decode_code(new)}, which replaced it")


def _require_free_paths(transaction: Transaction, code_ids: np.ndarray, fields: list[str]) -> None:
    for code in map(decode_code, code_ids.tolist() if fields else ()):
        directory = series.get_series_path(transaction.target, code).rstrip("/")
        paths = (series.get_series_path(transaction.target, code, name) for name in fields)
        if path := directory if os.path.islink(directory) else next(filter(os.path.exists, paths), None):  # noqa: PTH114
            raise make_collision_error(path)


def _find_affected_codes(plan: ConversionPlan, table: str) -> np.ndarray:
    """The code ids whose stored days the changes to `table` may alter."""
    industries = plan.old_manifest["industries"]
    is_renumbered = table == "industry" and list_industries(plan.tables[table])[: len(industries)] != industries
    if is_renumbered or set(plan.timelines[table].fields) - set(plan.old_fields):
        return plan.old_states["code"]
    rows = plan.changes[table]
    is_stored_day = rows.select(pl.col(pl.Date)).to_series() <= plan.old_days[-1].item()
    return rows["code"].filter(is_stored_day).replace(plan.renamed).unique().to_numpy()


def _rewrite_history(
    plan: ConversionPlan, timeline: Timeline, code_ids: np.ndarray, transaction: Transaction, totals: Totals
) -> None:
    """Recompute the stored days of `timeline`'s fields, and replace the files that differ."""
    day_count = len(totals.checksums)
    for code_id in np.intersect1d(code_ids, plan.old_states["code"][plan.old_states["last_traded_day"] != NO_DAY]):
        code = decode_code(code_id)
        first_day, close = series.read_series(series.get_series_path(transaction.root, code, "close"))
        ids, days = np.full(len(close), code_id), np.arange(first_day, first_day + len(close))
        for name, values in timeline.look_up(ids, days).items():
            values[np.isnan(close)] = np.nan
            old_values = np.full(len(days), np.nan, np.float32)
            if name in plan.old_fields:
                old_values = series.read_series(series.get_series_path(transaction.root, code, name))[1]
                if old_values.tobytes() == values.tobytes():
                    continue
            transaction.stage_history_change()
            content = series.serialise_series(first_day, values)
            replace_file(series.get_series_path(transaction.root, code, name), content)
            totals.checksums += series.compute_day_checksums(ids, days, {name: values}, day_count)
            totals.checksums -= series.compute_day_checksums(ids, days, {name: old_values}, day_count)
            totals.value_counts[name] += int(np.isfinite(values).sum() - np.isfinite(old_values).sum())
