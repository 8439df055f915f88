"""Single-factor analysis of expressions. See docs/factors.md."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from qlib_film.analysis.diagnostics import HORIZONS
from qlib_film.analysis.factor_samples import ENTRY_DELAY, load_controls, load_factor_samples, load_groups
from qlib_film.analysis.factor_statistics import FactorEvaluator, FactorStatistics
from qlib_film.console import log_info, track
from qlib_film.errors import InputError, format_names
from qlib_film.expressions import LIBRARIES, check_expressions, get_library, get_required_fields, is_category
from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR, get_day_range
from qlib_film.market.reader import QlibDataReader
from qlib_film.parallel import thread_map
from qlib_film.stats.inference import compute_mean_interval
from qlib_film.stats.metrics import summarise_ic
from qlib_film.stats.performance import compute_annual_return

DEFAULT_START = "2010-01-01"
DEFAULT_END = "2019-12-31"
"""The last day before the test period of the csi_all workflows."""
DEFAULT_CONTROLS = (
    *("float_size", "book_yield", "earnings_yield", "roe_avg", "profit_growth", "momentum", "ret1", "ret5", "ret20"),
    *("ma20_60", "vol20", "hl_range", "turn20", "volume_ratio", "illiquidity20"),
)
MAX_FACTORS, MAX_CONTROLS = 2000, 200
_VALUES_PER_BATCH = 1 << 27
_NAMED_EXPRESSION = re.compile(r"\s*(\w+)\s*=(?!=)(.*)", re.DOTALL)

Expressions = str | Sequence[str] | Mapping[str, str]


@dataclass(frozen=True)
class FactorAnalysis:
    pool: str
    dates: pd.DatetimeIndex
    horizon: int
    expressions: dict[str, str]
    statistics: dict[str, FactorStatistics]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row per factor, by descending absolute Rank ICIR."""
        rows = {name: self._summarise_factor(name) for name in self.statistics}
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("factor")
        return table.sort_values("Rank ICIR", key=abs, ascending=False, kind="stable")

    def annualise(self, returns: pd.Series) -> float:
        return compute_annual_return(returns, TRADING_DAYS_PER_YEAR / self.horizon)

    def _summarise_factor(self, name: str) -> dict[str, Any]:
        statistics = self.statistics[name]
        daily, test_count = statistics.daily, len(self.statistics)
        row: dict[str, Any] = {"Expression": self.expressions[name]}
        ratios = summarise_ic(daily[["IC", "Rank IC"]])
        for column in ("Rank IC", "IC"):
            row |= _name_interval(column, daily[column], test_count, self.horizon - 1) | {
                f"{column}IR": ratios[f"{column}IR"]
            }
        row |= {
            "Direction": statistics.direction,
            "Long Excess": self.annualise(statistics.long_excess),
            "Long-Short": self.annualise(statistics.long_short),
            **daily[["Turnover", "Autocorrelation", "Coverage"]].mean().to_dict(),
            "Days": daily["Rank IC"].count(),
        }
        correlations = statistics.control_correlations.dropna()
        nearest = correlations.abs().idxmax() if len(correlations) else None
        row |= {"Nearest Control": nearest, "Nearest Correlation": correlations.get(nearest, np.nan)}
        residual_overlap = (self.horizon - 1) * len(statistics.residual_rank_ic) // len(daily)
        row |= _name_interval("Residual Rank IC", statistics.residual_rank_ic, test_count, residual_overlap)
        row |= {
            f"Q{quintile} Excess": self.annualise(values) for quintile, values in statistics.quintile_returns.items()
        }
        row |= {f"Rank IC {horizon}d": value for horizon, value in statistics.rank_ic_by_horizon.items()}
        row |= {f"Rank IC {year}": value for year, value in daily["Rank IC"].groupby(daily.index.year).mean().items()}
        for kind, values in statistics.rank_ic_by_group.items():
            row |= {f"Rank IC {kind} {group}": value for group, value in values.items()}
        return row


def _name_interval(name: str, values: pd.Series, test_count: int, overlap: int) -> dict[str, float]:
    interval = compute_mean_interval(values, test_count, overlap)
    return {name: interval.pop("Mean")} | {f"{name} {key}": value for key, value in interval.items()}


def _list_named_expressions(given: Expressions) -> Iterator[tuple[str, str, bool]]:
    """Yield each name, its expression, and whether it comes from a library."""
    if isinstance(given, Mapping):
        yield from ((name, expression, False) for name, expression in given.items())
        return
    for text in [given] if isinstance(given, str) else given:
        if text.strip().lower() in LIBRARIES:
            yield from ((name, expression, True) for name, expression in get_library(text.strip()).items())
        elif match := _NAMED_EXPRESSION.fullmatch(text):
            yield match[1], match[2].strip(), False
        else:
            yield text.strip(), text.strip(), False


def _resolve_expressions(
    given: Expressions, reader: QlibDataReader, codes: list[str], max_count: int, *, skip_missing: bool = False
) -> dict[str, str]:
    """Return checked expressions by name. Those of a library, or all with `skip_missing`, may lack fields."""
    entries = list(_list_named_expressions(given))
    if len(entries) > max_count:
        raise InputError(f"Got {len(entries):,} expressions; expected at most {max_count:,}. Split them into parts.")
    expressions: dict[str, str] = {}
    available_fields: dict[str, bool] = {}
    skipped = []
    for name, expression, is_from_library in entries:
        if is_from_library or skip_missing:
            fields = set(get_required_fields(expression))
            available_fields |= {field: reader.has_field(field, codes) for field in fields - available_fields.keys()}
            if not all(available_fields[field] for field in fields):
                skipped.append(name)
                continue
        # A library's name may also be given by itself.
        if expressions.setdefault(name, expression) not in (expression, name) and expression != name:
            raise InputError(f"The name {name} is given to both {expressions[name]!r} and {expression!r}.")
    if skipped:
        missing = format_names(field for field, is_available in available_fields.items() if not is_available)
        log_info(f"Skipping {format_names(skipped)}: the data lacks {missing}.")
    check_expressions(reader, expressions, codes, "Convert files that have it.")
    if categories := [name for name, expression in expressions.items() if is_category(expression)]:
        raise InputError(f"{categories[0]} is a category, not a quantity. Use it in GroupRank or GroupDemean.")
    return expressions


def _get_days(reader: QlibDataReader, start: Any, end: Any, horizon: int) -> range:
    days = get_day_range(reader.days, start or DEFAULT_START, end or DEFAULT_END)
    if len(days) <= horizon + ENTRY_DELAY:
        hint = "" if end else " The default end precedes the workflows' test period; give a later `end` to include it."
        raise InputError(
            f"{start or DEFAULT_START} to {end or DEFAULT_END} has {len(days)} trading days; horizon {horizon} needs "
            f"{horizon + ENTRY_DELAY + 1}. The data runs from {reader.days[0]} to {reader.days[-1]}.{hint}"
        )
    return days


def analyse_factors(
    expressions: Expressions,
    data: QlibDataReader | Path | str,
    *,
    pool: str = "csi_all",
    start: Any = None,
    end: Any = None,
    horizon: int = 5,
    controls: Expressions | None = None,
) -> FactorAnalysis:
    """Evaluate each factor against the returns over `horizon` days from the next close.

    `expressions` and `controls` hold expressions, `name=expression` pairs, built-in names and library names. `data` is
    a Qlib directory. No price after `end` is used.
    """
    reader = data if isinstance(data, QlibDataReader) else QlibDataReader(Path(data).expanduser())
    if not isinstance(horizon, int) or horizon < 1:
        raise InputError(f"horizon is {horizon!r}; expected a whole number of trading days, at least 1.")
    days, codes = _get_days(reader, start, end, horizon), list(reader.read_pool(pool))
    factors = _resolve_expressions(expressions, reader, codes, MAX_FACTORS)
    if not factors:
        raise InputError("No factor to analyse. Give an expression, a built-in name or a library.")
    control_expressions = _resolve_expressions(
        DEFAULT_CONTROLS if controls is None else controls, reader, codes, MAX_CONTROLS, skip_missing=controls is None
    )
    samples = load_factor_samples(reader, pool, days, sorted({*HORIZONS, horizon}))
    evaluator = FactorEvaluator(
        samples,
        load_groups(samples),
        load_controls(samples, control_expressions),
        horizon,
        samples.find_earlier_samples(horizon),
    )
    # Each factor has a thread, and its regressions are too small for more.
    with threadpool_limits(1, "blas"):
        statistics = dict(
            zip(factors, track(_evaluate_batches(evaluator, factors), "Factors", len(factors)), strict=True)
        )
    if undefined := [name for name, result in statistics.items() if not result.daily["Rank IC"].count()]:
        log_info(f"No IC for {format_names(undefined)}: missing, or equal for all stocks, on every day.")
    return FactorAnalysis(pool, samples.dates, horizon, factors, statistics)


def _evaluate_batches(evaluator: FactorEvaluator, factors: dict[str, str]) -> Iterator[FactorStatistics]:
    samples, names = evaluator.samples, list(factors)
    batch_size = max(_VALUES_PER_BATCH // (len(samples.codes) * len(samples.days)), 1)
    for first in range(0, len(names), batch_size):
        batch = names[first : first + batch_size]
        pairs = zip(batch, samples.evaluate([factors[name] for name in batch]), strict=True)
        yield from thread_map(lambda pair: evaluator.compute_statistics(*pair), pairs)
        del pairs  # Frees this batch's values before the next batch is evaluated.
