"""Check any Qlib directory for gaps, stale dates and impossible bars."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from qlib_film.console import track
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.tables import PRICES
from qlib_film.market import rules
from qlib_film.market.codes import is_a_share
from qlib_film.market.reader import QlibDataReader

LONGEST_HOLIDAY = np.timedelta64(12, "D")
LONG_GAP_DAYS = 20
_ROUNDING = 1e-4


@dataclass
class CheckReport:
    reader: QlibDataReader
    stock_count: int = 0
    findings: DataQualityLog = field(default_factory=DataQualityLog)
    coverage: dict[int, float] = field(default_factory=dict)
    """By year, the share of traded days with a report."""

    def __str__(self) -> str:
        days = self.reader.days
        lines = [
            f"{self.reader.root}: {self.stock_count:,} stocks, {days[0]} to {days[-1]}, {len(days):,} trading days"
        ]
        lines += ["Findings", *(f"  {line}" for line in self.findings.format_lines() or ["none"])]
        lines += ["Report coverage", *(f"  {year}  {share:6.1%}" for year, share in self.coverage.items())]
        return "\n".join(lines)


def check_directory(root: Path | str, today: np.datetime64 | None = None) -> CheckReport:
    reader = QlibDataReader(Path(root).expanduser())
    report, days = CheckReport(reader), reader.days
    _check_dates(reader, today or np.datetime64("today"), report.findings)
    traded, reported = np.zeros((2, len(days)))
    stocks = {code: spans for code, spans in reader.read_pool("all").items() if is_a_share(code.upper())}
    for code, spans in track(stocks.items(), "Checking", len(stocks)):
        indices = _check_stock(reader, code, spans[0][0], spans[-1][1] + 1, report.findings)
        traded[indices] += 1
        reported[indices] += np.isfinite(reader.read(code, "net_profit", 0, len(days))[indices])
    years = days.astype("datetime64[Y]").astype(int) + 1970
    report.stock_count = len(stocks)
    report.coverage = {int(y): reported[years == y].sum() / max(traded[years == y].sum(), 1) for y in np.unique(years)}
    return report


def _check_dates(reader: QlibDataReader, today: np.datetime64, findings: DataQualityLog) -> None:
    days = reader.days
    for gap in np.flatnonzero(np.diff(days) > LONGEST_HOLIDAY):
        findings.add("gaps in the calendar, longer than any holiday", f"{days[gap]} to {days[gap + 1]}")
    is_stale = np.count_nonzero(reader.future_days < today) > 1 or today - days[-1] > LONGEST_HOLIDAY
    if is_stale:
        findings.add("stale calendar", f"it ends on {days[-1]}, {today - days[-1]} ago")
    for path in sorted((reader.root / "instruments").glob("*.txt")):
        last = max((spans[-1][1] for spans in reader.read_pool(path.stem).values()), default=0)
        if last < len(days) - 1:
            findings.add("stale pools", f"{path.stem} ends on {days[last]}")
    for code in reader.list_benchmarks():
        last = np.flatnonzero(np.isfinite(reader.read(code, "close", 0, len(days)))).max(initial=0)
        if last < len(days) - 1:
            findings.add("stale benchmarks", f"{code} ends on {days[last]}")


def _check_stock(reader: QlibDataReader, code: str, start: int, stop: int, findings: DataQualityLog) -> np.ndarray:
    """Returns the calendar indices on which the stock traded."""
    values = {name: reader.read(code, name, start, stop) for name in (*PRICES, "volume", "factor", "is_st")}
    traded = np.flatnonzero(np.isfinite(values["close"]))
    if not len(traded):
        findings.add("listed stocks with no prices", code)
        return traded
    open_, high, low, close, volume, factor, is_st = (series[traded] for series in values.values())
    dates = reader.days[traded + start]
    outside = (np.fmax(open_, close) > high * (1 + _ROUNDING)) | (np.fmin(open_, close) < low * (1 - _ROUNDING))
    skipped = np.diff(traded, prepend=traded[0])
    move = np.abs(close / np.append(close[0], close[:-1]) - 1)
    # A limit price is rounded to the cent, and a stock back from a suspension may have no limit.
    jumps = (move > rules.get_price_limit(code, dates, is_st) + 0.002 + 0.01 * np.nan_to_num(factor / close)) & (
        skipped == 1
    )
    jumps[: rules.count_unlimited_days(code, dates[0])] = False
    for kind, mask in {
        "impossible bars": outside | (low <= 0) | (volume < 0),
        "traded days without a factor": ~(factor > 0),
        "jumps beyond the price limit": jumps,
        f"gaps of over {LONG_GAP_DAYS} trading days, suspensions included, ending on": skipped > LONG_GAP_DAYS + 1,
    }.items():
        findings.add_rows(kind, code, dates, mask)
    if stop == len(reader.days) and stop - start - traded[-1] > LONG_GAP_DAYS + 1:
        findings.add("stale stocks, still listed but last traded on", f"{code} {dates[-1]}")
    return traded + start
