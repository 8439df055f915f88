"""Convert one batch of securities from buffered rows to series files."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from qlib_film.data import series
from qlib_film.data.adjust import adjust_bars
from qlib_film.data.bars import Bars, merge_duplicates, require_daily
from qlib_film.data.calendar import get_exchange_days, make_day_lookup
from qlib_film.data.consistency import require_positive_prices
from qlib_film.data.overlap import drop_stored_rows
from qlib_film.data.plan import ConversionPlan
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.state import NO_DAY, make_states, merge_states
from qlib_film.data.tables import REPORT_FIELDS
from qlib_film.data.timelines import build_st_timeline
from qlib_film.market.codes import decode_code, is_beijing


@dataclass
class Totals:
    """Sums over batches. The arrays have one value per calendar day."""

    checksums: np.ndarray
    traded_counts: np.ndarray
    """Traded rows of stocks."""
    discontinuity_counts: np.ndarray
    """Rows that follow a weekday without a trade and whose preclose departs from the last close."""
    value_counts: Counter[str] = field(default_factory=Counter)
    report_row_count: int = 0
    quality_log: DataQualityLog = field(default_factory=DataQualityLog)

    @classmethod
    def create(cls, day_count: int) -> "Totals":
        return cls(np.zeros(day_count, np.uint32), np.zeros(day_count, int), np.zeros(day_count, int))

    def add(self, other: "Totals") -> None:
        self.checksums += other.checksums
        self.traded_counts += other.traded_counts
        self.discontinuity_counts += other.discontinuity_counts
        self.value_counts.update(other.value_counts)
        self.report_row_count += other.report_row_count
        self.quality_log.merge(other.quality_log)


class BatchConverter:
    """Writes under `root`. `verify_overlap` compares the rows of stored days with the stored values."""

    def __init__(self, plan: ConversionPlan, root: Path, verify_overlap: bool) -> None:
        self.plan, self.root, self.verify_overlap, self.days = plan, root, verify_overlap, plan.calendar.days
        self.holidays = get_exchange_days(plan.tables.get("calendar"), is_open=False)
        names = plan.tables.get("name_history")
        self.st_timeline = None if names is None else build_st_timeline(names, plan.renamed, self.days)

    def convert_batch(self, code_ids: range) -> tuple[np.ndarray, Totals]:
        """Write the series of `code_ids`. Returns the securities' new states and the batch's totals."""
        totals = Totals.create(len(self.days))
        with np.errstate(all="ignore"):
            bars, states = self._read_new_rows(code_ids, totals.quality_log)
            if len(bars):
                self._log_irregular_rows(bars, states, totals.quality_log)
                states["first_row_day"] = np.where(
                    states["first_row_day"] == NO_DAY, bars["day"][bars.starts], states["first_row_day"]
                )
                states["last_row_day"] = bars["day"][bars.ends]
                if len(bars := bars.select(bars.find_traded_rows())):
                    traded_states = make_states(bars.get_code_ids(), states)
                    self._write_traded_rows(bars, traded_states, totals)
                    states = merge_states(states, traded_states)
        return states, totals

    def _read_new_rows(self, code_ids: range, log: DataQualityLog) -> tuple[Bars, np.ndarray]:
        """The rows with prices on open days that are not yet stored, and one state per security in them."""
        bars = Bars(self.plan.source.bars.read(code_ids), self.plan.source.files)
        is_converted = np.array(list(map(self.plan.is_converted, bars.get_code_ids().tolist())))
        for code_id in sorted(set(bars.get_code_ids()[~is_converted].tolist()) - self.plan.renamed.keys()):
            code = decode_code(code_id)
            reason = "Beijing codes are not supported" if is_beijing(code) else "neither A share nor index"
            log.add(f"securities left out, as {reason}", code)
        bars = bars.select(bars.repeat(is_converted))
        if len(bars):
            bars = merge_duplicates(bars, log)
            bars.columns["day"] = make_day_lookup(self.days)[bars["date"].view(np.int64)]
            has_prices = bars["has_prices"] == 1
            if has_prices.any():
                require_daily(Bars({n: bars[n] for n in ("code", "date", "file")}, bars.files).select(has_prices))
            require_positive_prices(bars)
            kind = "rows left out, on days when the market was closed or no stock has a bar"
            bars.log_rows(log, kind, has_prices & (bars["day"] < 0))
            bars = bars.select(bars["day"] >= 0)
        states = make_states(bars.get_code_ids(), self.plan.old_states)
        if self.plan.base and len(bars):
            bars = drop_stored_rows(bars, states, self.plan.base, verify=self.verify_overlap)
        has_prices = bars["has_prices"] == 1
        bars.log_rows(log, "rows left out, as no file has the day's open, high, low and close", ~has_prices)
        bars = bars.select(has_prices)
        return bars, make_states(bars.get_code_ids(), states)

    def _log_irregular_rows(self, bars: Bars, states: np.ndarray, log: DataQualityLog) -> None:
        status, has_volume = bars["tradestatus"], bars["volume"] > 0
        for kind, mask in {
            "rows marked as trading with no volume": (status == 1) & (bars["volume"] == 0),
            "rows with volume while suspended": (status == 0) & has_volume,
            "rows with volume but no close": has_volume & ~(bars["close"] > 0),
        }.items():
            bars.log_rows(log, f"{kind}, taken as suspended", mask & ~bars.is_index)
        last_days = bars.shift(bars["day"], states["last_row_day"])
        bars.log_rows(
            log, "rows after a gap, which is taken as suspended", (last_days != NO_DAY) & (bars["day"] > last_days + 1)
        )

    def _write_traded_rows(self, bars: Bars, states: np.ndarray, totals: Totals) -> None:
        code_ids, days, day_count = bars["code"], bars["day"], len(self.days)
        last_days = states["last_traded_day"].copy()
        if self.st_timeline:
            named = self.st_timeline.look_up(code_ids, days)["is_st"]
            bars.columns["is_st"] = np.where(np.isnan(bars["is_st"]), named, bars["is_st"])
        derived, is_ex_date = adjust_bars(bars, states, totals.quality_log)
        fields = {
            name: series.convert_to_stored(derived[name] if name in derived else bars[name])
            for name in self.plan.bar_fields
        }
        for timeline in self.plan.timelines.values():
            fields |= timeline.look_up(code_ids, days)
        series.write_rows(self.root, bars, fields, last_days, len(self.plan.old_days))

        has_report = np.zeros(len(bars), bool)
        for name, values in fields.items():
            has_value = np.isfinite(values)
            totals.value_counts[name] = int(np.count_nonzero(has_value))
            if name in REPORT_FIELDS:
                has_report |= has_value
        totals.report_row_count = int(np.count_nonzero(has_report))
        totals.checksums = series.compute_day_checksums(code_ids, days, fields, day_count)
        totals.traded_counts = np.bincount(days[~bars.is_index], minlength=day_count)
        ex_days, days_before = days[is_ex_date], bars.shift(days, last_days)[is_ex_date]
        follows_gap = np.busday_count(self.days[days_before], self.days[ex_days], holidays=self.holidays) > 1
        totals.discontinuity_counts = np.bincount(ex_days[follows_gap], minlength=day_count)
