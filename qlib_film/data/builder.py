"""Write the next version of a Qlib directory. A full conversion is an append to an empty one."""

from typing import Any

import numpy as np

from qlib_film.console import track
from qlib_film.data import side_tables
from qlib_film.data.append import begin_append
from qlib_film.data.bar_files import find_index_rows
from qlib_film.data.batches import BatchConverter, Totals
from qlib_film.data.plan import ConversionPlan
from qlib_film.data.pool_files import write_pool_files
from qlib_film.data.pools import BENCHMARK
from qlib_film.data.publish import Transaction
from qlib_film.data.state import NO_DAY, STATE_FILE, RawPrices, merge_states, serialise_states
from qlib_film.data.summary import Summary
from qlib_film.data.timelines import list_industries
from qlib_film.errors import InputError
from qlib_film.market.codes import decode_code
from qlib_film.market.reader import CALENDAR_FILE, FORMAT_VERSION
from qlib_film.parallel import thread_map

# A day on which this many stocks, and this share of them, jump across a gap follows days that the files lack.
_MIN_DISCONTINUITIES, _MIN_APPENDED_DISCONTINUITIES, _MIN_DISCONTINUITY_SHARE = 10, 2, 0.3


def build_directory(plan: ConversionPlan, transaction: Transaction, *, verify_overlap: bool) -> Summary:
    """Write the new version and finish `transaction`, short of publishing it."""
    days, totals = plan.calendar.days, Totals.create(len(plan.calendar.days))
    if plan.base:
        begin_append(plan, transaction, totals)
    else:
        transaction.begin_conversion()
    converter, batches = BatchConverter(plan, transaction.root, verify_overlap), plan.source.bars.plan_batches()
    new_states = [plan.old_states[:0]]
    for states, batch_totals in track(thread_map(converter.convert_batch, batches), "Writing series", len(batches)):
        new_states.append(states)
        totals.add(batch_totals)
    states = merge_states(plan.old_states, np.concatenate(new_states))
    plan.quality_log.merge(totals.quality_log)
    _require_no_missing_days(plan, totals)

    is_traded, is_index = states["last_traded_day"] != NO_DAY, find_index_rows(states["code"])
    for code_id in np.setdiff1d(states["code"][~is_traded], plan.old_states["code"]):
        plan.quality_log.add("securities left out, as they never trade", decode_code(code_id))
    stocks, indices = states[is_traded & ~is_index], states[is_traded & is_index]
    if not len(stocks):
        raise InputError("No A share has a bar on a day when the exchange was open. Check the date column.")
    manifest = _make_manifest(plan, totals, stocks, indices) | write_pool_files(plan, stocks, transaction)
    if manifest != plan.old_manifest or plan.changes or transaction.is_staged:
        if len(days) == len(plan.old_days):
            transaction.stage_history_change()  # Without a new day, the calendar cannot mark the commit.
        _write_state(plan, states, transaction)
        transaction.finish(manifest)
    added_day_count = len(days) - len(plan.old_days) if plan.base else None
    row_counts = int(totals.traded_counts.sum()), totals.report_row_count
    return Summary(transaction.target, days, manifest, plan.quality_log, *row_counts, added_day_count)


def _require_no_missing_days(plan: ConversionPlan, totals: Totals) -> None:
    counts = totals.discontinuity_counts
    min_count = _MIN_APPENDED_DISCONTINUITIES if plan.base else _MIN_DISCONTINUITIES
    for day in np.flatnonzero((counts >= min_count) & (counts > _MIN_DISCONTINUITY_SHARE * totals.traded_counts)):
        raise InputError(
            f"Trading days are missing before {plan.calendar.days[day]}: the preclose of {counts[day]:,} stocks "
            "differs from their last close, so the returns in between would be lost. Add the bars of those days or, "
            "if the exchange was closed, its calendar."
        )


def _write_state(plan: ConversionPlan, states: np.ndarray, transaction: Transaction) -> None:
    days, future = plan.calendar.days, plan.calendar.future
    for path, dates in {CALENDAR_FILE: days, "calendars/day_future.txt": np.append(days, future)}.items():
        transaction.add_file(path, "".join(f"{date}\n" for date in dates.astype(str).tolist()).encode())
    transaction.add_file(STATE_FILE, serialise_states(states))
    changed = {name: rows for name, rows in plan.tables.items() if name in plan.changes or not plan.base}
    for path, content in side_tables.serialise_tables(changed):
        transaction.add_file(path, content)


def _make_manifest(plan: ConversionPlan, totals: Totals, stocks: np.ndarray, indices: np.ndarray) -> dict[str, Any]:
    value_counts = {name: count for name in sorted(plan.fields) if (count := totals.value_counts[name])}
    names = side_tables.get_security_names(plan.tables)
    stock_ids, index_ids = stocks["code"].tolist(), indices["code"].tolist()
    return {
        "format": FORMAT_VERSION,
        "last_day": str(plan.calendar.days[-1]),
        "fields": list(value_counts),
        "empty_fields": sorted(set(plan.fields) - value_counts.keys()),
        "value_counts": value_counts,
        "user_fields": {
            name: timing._asdict() | {"last_date": str(plan.tables[side_tables.FIELD_PREFIX + name]["date"].max())}
            for name, timing in plan.timings.items()
        },
        "indices": [BENCHMARK, *map(decode_code, index_ids)],
        "industries": list_industries(plan.tables.get("industry")),
        "stocks": list(map(decode_code, stock_ids)),
        "names": {decode_code(code_id): names[code_id] for code_id in stock_ids + index_ids if code_id in names},
        "renamed": {decode_code(old): decode_code(new) for old, new in sorted(plan.renamed.items())},
        "raw_prices": {
            decode_code(code_id): RawPrices(quality).name.lower()
            for code_id, quality in stocks[["code", "raw_prices"]].tolist()
            if quality != RawPrices.EXACT
        },
        "day_checksums": totals.checksums.astype("<u4").tobytes().hex(),
    }
