"""Index enhancement: the strategy that builds each rebalance's problem from the data and records its outcome."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from qlib_film.backtest.strategy import PlannedStrategy, Rebalance
from qlib_film.market.indexing import build_membership_mask
from qlib_film.market.quotes import Quotes
from qlib_film.market.reader import Pool, QlibDataReader
from qlib_film.market.rules import get_lot_rule
from qlib_film.portfolio.costs import Costs
from qlib_film.portfolio.limits import EnhancementOptions, RebalanceProblem, Relaxation
from qlib_film.portfolio.lots import OrderSizes, round_to_lots
from qlib_film.portfolio.optimiser import optimise_trades
from qlib_film.portfolio.orders import AccountSnapshot, create_open_orders, select_executable_orders
from qlib_film.risk import load_index_weights, load_risk_model

VOLUME_WINDOW = 20
MAX_STANDARD_SCORE = 3.0
# An order is uneconomic if the minimum commission exceeds this share of its value.
MAX_COMMISSION_SHARE = 0.002


def standardise_scores(scores: pd.Series, transform: str) -> pd.Series:
    """Return z-scores, or the normal quantiles of the ranks, clipped to MAX_STANDARD_SCORE."""
    scores = scores.astype(np.float64)
    if transform == "rank":
        standard = ndtri((scores.rank() - 0.5) / len(scores))
    else:
        standard = (scores - scores.mean()) / (scores.std(ddof=0) if scores.nunique() > 1 else np.inf)
    return standard.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)


class IndexEnhancementStrategy(PlannedStrategy):
    """Maximises expected return less risk and costs against the pool `index`; see docs/enhanced-indexing.md."""

    options_type = EnhancementOptions

    def __init__(self, signal: pd.Series | pd.DataFrame, **options: Any) -> None:
        self.options = self.options_type.parse(type(self).__name__, options)
        super().__init__(signal, self.options.rebalance)
        self._summaries: dict[pd.Timestamp, dict[str, float]] = {}
        self._exposures: dict[pd.Timestamp, dict[str, float]] = {}
        self._relaxations: list[tuple[Any, ...]] = []

    def list_codes(self, reader: QlibDataReader) -> list[str]:
        return sorted({*super().list_codes(reader), *reader.read_pool(self.options.index)})

    def bind_market(self, quotes: Quotes, costs: Costs, days: range, signal_days: np.ndarray | None = None) -> None:
        super().bind_market(quotes, costs, days, signal_days)
        options, reader = self.options, quotes.reader
        options.check_data(reader, self.benchmark)
        self._index_weights = load_index_weights(reader, options.index, self.benchmark)
        self._risk_model = load_risk_model(reader)
        self._codes = pd.Index(quotes.codes, object)
        self._lot_rules = np.array([get_lot_rule(code) for code in quotes.codes], float)
        self._is_restricted = self._codes.isin(options.restricted)
        self._is_in_pool = np.ones(quotes.is_trading.shape, bool)
        if options.pool:
            spans: Pool = {code: [] for code in quotes.codes} | reader.read_pool(options.pool)
            self._is_in_pool = build_membership_mask(spans, quotes.codes, quotes.days.start, quotes.days.stop)

    def _align_values(self, values: Any, missing: float = 0.0) -> np.ndarray:
        """Return a mapping from codes as an array over `quotes.codes`."""
        aligned = np.full(len(self._codes), missing)
        series, rows = pd.Series(values, dtype=float), self.quotes.rows
        is_known = np.array([code in rows for code in series.index.tolist()], bool)
        aligned[[rows[code] for code in series.index[is_known].tolist()]] = series.to_numpy()[is_known]
        return aligned

    def _compute_order_caps(self, rows: np.ndarray, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the most shares that may be bought and sold, given suspensions, price limits and recent volume."""
        quotes = self.quotes
        cap = np.where(quotes.is_trading[rows, column], np.inf, 0)
        if self.options.max_volume_share:
            volume = quotes.volume[rows, max(column + 1 - VOLUME_WINDOW, 0) : column + 1]
            day_counts = np.isfinite(volume).sum(axis=1)
            mean_volume = np.nansum(volume, axis=1) / day_counts.clip(min=1) * quotes.factor[rows, column]
            cap = np.minimum(cap, np.where(day_counts > 0, mean_volume * self.options.max_volume_share, np.inf))
        close, (ceiling, floor) = quotes.last_close[rows, column], quotes.limit_thresholds
        return np.where(close >= ceiling[rows, column], 0, cap), np.where(close <= floor[rows, column], 0, cap)

    def compute_rebalance(self, day: int, scores: pd.Series, account: AccountSnapshot) -> Rebalance:
        if account.total_value <= 0:
            return Rebalance({})
        options, quotes, costs, column = self.options, self.quotes, self.costs, day - self.quotes.days.start
        standard_scores = self._align_values(standardise_scores(scores, options.score_transform), np.nan)
        index_weights, held = (
            self._align_values(self._index_weights.get_weights(day)),
            self._align_values(account.shares),
        )
        rows = np.flatnonzero(np.isfinite(standard_scores) | (index_weights > 0) | (held > 0))
        codes = self._codes[rows].tolist()
        standard_scores, index_weights, held = standard_scores[rows], index_weights[rows], held[rows]
        # A stock without any price cannot trade, so its nominal price has no effect.
        prices = np.nan_to_num(quotes.last_close[rows, column], nan=1.0)
        share_weights = prices / account.total_value

        risk = self._risk_model.get_snapshot(day, codes)
        return_scale = options.information_coefficient * np.sqrt(np.median(risk.specific_variance) * options.horizon)
        cost_rate = costs.commission + costs.slippage
        problem = RebalanceProblem(
            options,
            codes,
            np.nan_to_num(standard_scores) * return_scale,
            held * share_weights,
            index_weights,
            risk,
            cost_rate + account.buy_duty_rate * costs.stamp_duty,
            cost_rate + account.sell_duty_rate * costs.stamp_duty,
        )
        exclusions = {"restricted": self._is_restricted[rows], "pool": ~self._is_in_pool[rows, column]}
        is_excluded = exclusions["restricted"] | exclusions["pool"]
        max_active = 1.0 if options.max_active_weight is None else options.max_active_weight
        max_weights = index_weights + np.where(np.isnan(standard_scores), 0, max_active)
        max_buy, max_sell = self._compute_order_caps(rows, column)
        sizes = OrderSizes(
            held,
            share_weights,
            min_lot=self._lot_rules[rows, 0],
            increment=self._lot_rules[rows, 1],
            min_economic=costs.min_commission / MAX_COMMISSION_SHARE / prices,
            max_buy=max_buy,
            max_sell=np.minimum(max_sell, self._align_values(account.sellable, np.inf)[rows]),
            min_target=np.where(is_excluded, 0, (index_weights - max_active).clip(min=0) / share_weights),
            max_target=np.where(is_excluded, 0, max_weights / share_weights),
        )
        shares = round_to_lots(problem, sizes, optimise_trades(problem, sizes.weight_bounds))
        changes = _limit_to_cash(problem, shares, account)
        trades = self._align_values(changes)[rows] * share_weights
        self._record_outcome(pd.Timestamp(self.dates[day]), problem, trades, exclusions)
        reasons = {"pool": "outside the pool", "restricted": "restricted"}
        return Rebalance(
            changes, {codes[row]: text for name, text in reasons.items() for row in np.flatnonzero(exclusions[name])}
        )

    def _record_outcome(
        self, date: pd.Timestamp, problem: RebalanceProblem, trades: np.ndarray, exclusions: dict[str, np.ndarray]
    ) -> None:
        weights, measures = problem.weights + trades, problem.compute_measures(trades)
        self._summaries[date] = {
            "forecast_tracking_error": problem.compute_tracking_error(trades),
            "expected_return": (weights - problem.index_weights) @ problem.expected_returns,
            "turnover": measures[-1],
            "member_share": 1 - measures[-2] / self.options.invested,
            "holding_count": int(np.count_nonzero(weights)),
            "cash_share": 1 - weights.sum(),
        }
        self._exposures[date] = dict(zip(problem.risk.factor_names, measures[:-2], strict=True))
        relaxations = problem.find_relaxations(trades)
        for limit, is_excluded in exclusions.items():
            held_rows = np.flatnonzero(is_excluded & (weights > 0))
            relaxations += [Relaxation(limit, problem.codes[row], 0.0, weights[row]) for row in held_rows]
        self._relaxations += [(date, *relaxation) for relaxation in relaxations]

    def get_artifacts(self) -> dict[str, pd.DataFrame]:
        tables = {"rebalances": self._summaries, "exposures": self._exposures}
        artifacts = {
            name: pd.DataFrame.from_dict(rows, "index").rename_axis("datetime") for name, rows in tables.items()
        }
        return artifacts | {"relaxations": pd.DataFrame(self._relaxations, columns=["datetime", *Relaxation._fields])}


def _limit_to_cash(problem: RebalanceProblem, shares: np.ndarray, account: AccountSnapshot) -> dict[str, float]:
    """Return the signed `shares` that the cash covers, by code, with the best expected return first."""
    rows = np.flatnonzero(shares)
    rows = rows[np.argsort(-problem.expected_returns[rows], kind="stable")]
    requested = create_open_orders({problem.codes[row]: shares.item(row) for row in rows}, account, {}, {})
    orders = select_executable_orders(requested, account)
    return {order.instrument: order.shares if order.side == "buy" else -order.shares for order in orders}
