"""The options of index enhancement, and its limits on a portfolio as linear rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR
from qlib_film.market.codes import parse_code
from qlib_film.market.reader import QlibDataReader
from qlib_film.options import Options
from qlib_film.portfolio.schedule import Frequency
from qlib_film.risk import STYLE_NAMES, RiskSnapshot
from qlib_film.risk.index_weights import EQUAL_WEIGHT_BENCHMARK, PRICE_INDICES

Fraction = Annotated[float, Field(ge=0, le=1)]

# A smaller excess over a limit is rounding error.
LIMIT_TOLERANCE = 1e-4
# The range around `invested` that lot rounding may use.
INVESTED_RANGE = (-0.005, 0.002)
_DEFAULT_STYLE_LIMITS: dict[str, float | None] = {
    "size": 0.3,
    "beta": 0.3,
    "residual_volatility": 0.3,
    "liquidity": 0.3,
}


class EnhancementOptions(Options):
    """docs/enhanced-indexing.md describes each option. None lifts a limit."""

    index: str
    pool: str | None = None
    restricted: tuple[str, ...] = ()
    rebalance: Frequency = "signal"
    invested: float = Field(0.995, gt=0, le=1)

    score_transform: Literal["rank", "zscore"] = "zscore"
    information_coefficient: float = Field(0.05, gt=0, le=1)
    horizon: PositiveInt = 20
    risk_aversion: PositiveFloat = 2.0

    max_tracking_error: float | None = Field(0.06, gt=0, le=1)
    max_active_weight: Fraction | None = 0.01
    max_industry_weight: Fraction | None = 0.02
    max_style_exposure: NonNegativeFloat | dict[str, NonNegativeFloat | None] | None = _DEFAULT_STYLE_LIMITS
    min_member_share: Fraction = 0.8
    max_turnover: Fraction | None = 0.15
    max_volume_share: float | None = Field(0.1, gt=0, le=1)

    @field_validator("restricted", mode="before")
    @classmethod
    def _parse_codes(cls, entries: object) -> tuple[str, ...]:
        # YAML reads an unquoted 000010 as the octal number 8, so numbers are ambiguous.
        if not isinstance(entries, list | tuple) or not all(isinstance(e, str) and parse_code(e) for e in entries):
            raise ValueError("expected a list of stock codes such as SH600000")
        return tuple(str(parse_code(entry)) for entry in entries)

    @field_validator("max_style_exposure")
    @classmethod
    def _check_style_names(cls, limits: object) -> object:
        for name in limits.keys() - set(STYLE_NAMES) if isinstance(limits, dict) else ():
            raise make_unknown_name_error("style", name, STYLE_NAMES)
        return limits

    def get_style_limit(self, name: str) -> float | None:
        limits = self.max_style_exposure
        return limits.get(name) if isinstance(limits, dict) else limits

    def check_data(self, reader: QlibDataReader, benchmark: str | None) -> None:
        """Raise InputError if a pool is missing, or if `benchmark` is known to be another pool's index."""
        for name in filter(None, (self.index, self.pool)):
            reader.read_pool(name)
        expected, known = PRICE_INDICES.get(self.index.lower()), {*PRICE_INDICES.values(), EQUAL_WEIGHT_BENCHMARK}
        if expected and benchmark and benchmark.upper() in known - {expected}:
            raise InputError(f"backtest.benchmark is {benchmark}; expected {expected}, as the index is {self.index}.")


class Relaxation(NamedTuple):
    """A limit, named by its option, that the planned portfolio exceeds. `name` is the stock, industry or style."""

    limit: str
    name: str
    bound: float
    value: float


class LimitRows(NamedTuple):
    """Bounds on `RebalanceProblem.compute_measures`; `limits` names each row's option."""

    limits: list[str]
    names: list[str]
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True)
class RebalanceProblem:
    """Arrays over `codes`. Weights and trades are fractions of the account; returns are over `options.horizon` days.

    The measures of a portfolio are its active factor exposures, its weight outside the index, and its sales.
    """

    options: EnhancementOptions
    codes: list[str]
    expected_returns: np.ndarray
    weights: np.ndarray
    index_weights: np.ndarray
    risk: RiskSnapshot
    buy_cost_rate: float
    sell_cost_rate: float

    @cached_property
    def loadings(self) -> np.ndarray:
        """The change in each measure but the sales per unit of weight, shape (codes, factors + 1)."""
        return np.column_stack([self.risk.exposures, self.index_weights == 0])

    def compute_measures(self, trades: np.ndarray) -> np.ndarray:
        return np.append((self.weights + trades - self.index_weights) @ self.loadings, -trades.clip(max=0).sum())

    def compute_tracking_error(self, trades: np.ndarray) -> float:
        variance = self.risk.compute_variance(self.weights + trades - self.index_weights)
        return float(np.sqrt(variance * TRADING_DAYS_PER_YEAR))

    @cached_property
    def limit_rows(self) -> LimitRows:
        options, risk = self.options, self.risk
        symmetric = [("max_style_exposure", name, options.get_style_limit(name)) for name in risk.style_names]
        symmetric += [("max_industry_weight", name, options.max_industry_weight) for name in risk.industry_names]
        rows = [("invested", "", *(options.invested - 1 + offset for offset in INVESTED_RANGE))]
        rows += [(*label, *((-np.inf, np.inf) if bound is None else (-bound, bound))) for *label, bound in symmetric]
        rows.append(("min_member_share", "", -np.inf, (1 - options.min_member_share) * options.invested))
        rows.append(("max_turnover", "", -np.inf, np.inf if options.max_turnover is None else options.max_turnover))
        limits, names, lower, upper = zip(*rows, strict=True)
        return LimitRows(list(limits), list(names), np.array(lower), np.array(upper))

    def find_relaxations(self, trades: np.ndarray) -> list[Relaxation]:
        """Return every limit that the portfolio exceeds after `trades`."""
        options, rows, measures = self.options, self.limit_rows, self.compute_measures(trades)
        bounds = measures.clip(rows.lower, rows.upper)
        relaxations = []
        for row in np.flatnonzero(np.abs(measures - bounds) > LIMIT_TOLERANCE):
            bound, value = bounds[row], measures[row]
            if rows.limits[row] == "invested":
                bound, value = options.invested, 1 + value
            elif rows.limits[row] == "min_member_share":
                bound, value = options.min_member_share, 1 - value / options.invested
            relaxations.append(Relaxation(rows.limits[row], rows.names[row], bound, value))
        tracking_error = self.compute_tracking_error(trades)
        if options.max_tracking_error and tracking_error > options.max_tracking_error + LIMIT_TOLERANCE:
            relaxations.append(Relaxation("max_tracking_error", "", options.max_tracking_error, tracking_error))
        if (limit := options.max_active_weight) is not None:
            active = self.weights + trades - self.index_weights
            relaxations += [
                Relaxation("max_active_weight", self.codes[row], np.copysign(limit, active[row]), active[row])
                for row in np.flatnonzero(np.abs(active) > limit + LIMIT_TOLERANCE)
            ]
        return relaxations
