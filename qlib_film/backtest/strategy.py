"""The one path from scores to orders, which Qlib's executor and the daily order list both call."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from qlib.backtest.decision import Order, TradeDecisionWO
from qlib.strategy.base import BaseStrategy

from qlib_film.backtest.exchange import AShareExchange
from qlib_film.console import log_info
from qlib_film.errors import InputError, format_names
from qlib_film.market.calendar import get_day_range
from qlib_film.market.quotes import Quotes
from qlib_film.market.reader import QlibDataReader
from qlib_film.portfolio.costs import Costs
from qlib_film.portfolio.equal_weight import TopRankOptions, compute_equal_weight_changes
from qlib_film.portfolio.orders import (
    AccountSnapshot,
    PlannedOrder,
    PlanState,
    carry_over_orders,
    compute_remaining_cash,
    create_open_orders,
    select_executable_orders,
)
from qlib_film.portfolio.schedule import Frequency, build_extended_dates, build_schedule
from qlib_film.qlib_adapter import get_active_reader

# The share of the selected stocks that may be unaffordable without a notice.
_MAX_UNAFFORDABLE_SHARE = 0.05


class Rebalance(NamedTuple):
    """Signed changes in shares, with purchases in order of priority, and the reasons that differ from the default."""

    changes: Mapping[str, float]
    reasons: Mapping[str, str] = {}


class Plan(NamedTuple):
    orders: list[PlannedOrder]
    state: PlanState
    is_rebalance: bool


class PlannedStrategy(BaseStrategy):
    """Plans each day's orders from the previous close. A subclass implements `compute_rebalance`."""

    benchmark: str | None = None

    def __init__(self, signal: pd.Series | pd.DataFrame, frequency: Frequency = "signal") -> None:
        super().__init__()
        if not isinstance(signal, pd.Series | pd.DataFrame):
            raise InputError(f"{type(self).__name__} has signal={signal!r}; expected <PRED> or a pandas object.")
        scores = signal.iloc[:, 0] if isinstance(signal, pd.DataFrame) else signal
        self.scores = scores[np.isfinite(scores)].reorder_levels(["datetime", "instrument"]).sort_index()
        self.frequency = frequency
        self.planned_orders: dict[pd.Timestamp, list[PlannedOrder]] = {}
        self._state: PlanState | None = None
        self._exchange: Any = None

    @abstractmethod
    def compute_rebalance(self, day: int, scores: pd.Series, account: AccountSnapshot) -> Rebalance:
        """Return the trades to request after the close of `day`. `scores` is indexed by code, best first."""

    def list_codes(self, reader: QlibDataReader) -> list[str]:
        """Return every stock that the strategy may buy."""
        return sorted(self.scores.index.unique("instrument"))

    def get_artifacts(self) -> dict[str, pd.DataFrame]:
        """Return the strategy's own tables, to be saved with a backtest."""
        return {}

    def bind_market(self, quotes: Quotes, costs: Costs, days: range, signal_days: np.ndarray | None = None) -> None:
        """Prepare to plan the orders dealt on `days`. `signal_days` defaults to the days that have scores."""
        self.quotes, self.costs = quotes, costs
        self.dates = build_extended_dates(quotes.reader)
        signal_dates = self.scores.index.unique("datetime").to_numpy().astype("datetime64[D]")
        self._scored_days = np.searchsorted(self.dates, signal_dates, side="right") - 1
        self._signal_dates = dict(zip(self._scored_days.tolist(), pd.DatetimeIndex(signal_dates), strict=True))
        signal_days = self._scored_days if signal_days is None else signal_days
        self.schedule = build_schedule(self.dates, signal_days, self.frequency)
        self._state = None

    def take_snapshot(
        self, day: int, holdings: Mapping[str, float], cash: float, sellable: Mapping[str, float]
    ) -> AccountSnapshot:
        quotes, column = self.quotes, day - self.quotes.days.start
        return AccountSnapshot(
            {code: count for code in sorted(holdings) if (count := round(holdings[code]))},
            {code: round(count) for code, count in sellable.items()},
            cash,
            dict(zip(quotes.codes, quotes.last_close[:, column].tolist(), strict=True)),
            {quotes.codes[row] for row in np.flatnonzero(quotes.is_trading[:, column]).tolist()},
            self.costs,
            *quotes.duty_rates[column],
        )

    def _get_ranked_scores(self, signal_day: int) -> pd.Series:
        if signal_day not in self._signal_dates:
            raise InputError(f"The rebalance needs the scores of {self.dates[signal_day]}, and there are none.")
        return self.scores.xs(self._signal_dates[signal_day]).sort_values(ascending=False, kind="stable")

    def plan_orders(self, day: int, account: AccountSnapshot, state: PlanState | None, force: bool = False) -> Plan:
        """Plan the orders for the day after `day`. With `force`, rebalance on the latest scores."""
        signal_day = self.schedule.get(day)
        if force and len(earlier_days := self._scored_days[self._scored_days <= day]):
            signal_day = int(earlier_days[-1])
        if signal_day is None:
            return self._plan_carry_over(day, account, state)
        scores = self._get_ranked_scores(signal_day)
        return self._plan_rebalance(day, account, self.compute_rebalance(day, scores, account), scores.index.tolist())

    def _plan_rebalance(self, day: int, account: AccountSnapshot, rebalance: Rebalance, ranking: list[str]) -> Plan:
        ranks = dict(zip(ranking, range(1, len(ranking) + 1), strict=True))
        orders = create_open_orders(rebalance.changes, account, ranks, rebalance.reasons)
        cash_share = max(compute_remaining_cash(orders, account), 0) / (account.total_value or 1)
        state = PlanState.model_construct(date=self.dates[day].item(), open_orders=orders, cash_share=cash_share)
        return Plan(select_executable_orders(orders, account), state, True)

    def _plan_carry_over(self, day: int, account: AccountSnapshot, state: PlanState | None) -> Plan:
        orders = {}
        if state and state.open_orders:
            quotes = self.quotes
            earlier_factor = quotes.factor[:, quotes.get_column(pd.Timestamp(state.date))]
            ratios = (quotes.factor[:, day - quotes.days.start] / earlier_factor).tolist()
            orders = carry_over_orders(state, account, {code: ratios[quotes.rows[code]] for code in state.open_orders})
        state = PlanState.model_construct(date=self.dates[day].item(), open_orders=orders)
        return Plan(select_executable_orders(orders, account), state, False)

    def _bind_exchange(self) -> None:
        """Use the executor's exchange if it is ours, and otherwise the active data with default costs."""
        exchange = self._exchange = self.trade_exchange
        is_ours = isinstance(exchange, AShareExchange)
        reader = exchange.quotes.reader if is_ours else get_active_reader()
        days = get_day_range(reader.days, *self.trade_calendar.get_all_time())
        if is_ours:
            self.bind_market(exchange.quotes, exchange.costs, days)
        else:
            codes = sorted({*self.list_codes(reader), *self.trade_position.get_stock_list()})
            self.bind_market(Quotes(reader, codes, days), Costs(), days)

    def _needs_plan(self, day: int) -> bool:
        return day in self.schedule or bool(self._state and self._state.open_orders)

    def generate_trade_decision(self, execute_result: Any = None) -> TradeDecisionWO:
        is_first_step = self.trade_calendar.get_trade_step() == 0
        if is_first_step or self._exchange is None:
            self._bind_exchange()
        start, end = self.trade_calendar.get_step_time()
        day = self.quotes.days[self.quotes.get_column(start)] - 1
        force = is_first_step and self.frequency == "signal"
        orders = (
            self._create_qlib_orders(day, force, start, end) if day >= 0 and (force or self._needs_plan(day)) else []
        )
        if isinstance(self._exchange, AShareExchange):
            orders += self._exchange.create_write_offs(self.trade_position, start, end)
        return TradeDecisionWO(orders, self)

    def _create_qlib_orders(self, day: int, force: bool, start: pd.Timestamp, end: pd.Timestamp) -> list[Order]:
        quotes, amounts = self.quotes, self.trade_position.get_stock_amount_dict()
        column = day - quotes.days.start
        holdings = {code: amount * quotes.factor.item(quotes.rows[code], column) for code, amount in amounts.items()}
        account = self.take_snapshot(day, holdings, self.trade_position.get_cash(), {})
        self.planned_orders[start], self._state, _ = self.plan_orders(day, account, self._state, force)
        orders = []
        for code, side, shares, *_ in self.planned_orders[start]:
            # An exit includes the shares that a distribution adds overnight.
            is_exit = side == "sell" and shares == account.shares[code]
            amount = amounts[code] if is_exit else shares / quotes.factor.item(quotes.rows[code], column + 1)
            orders.append(Order(code, amount, Order.BUY if side == "buy" else Order.SELL, start, end))
        return orders


class TopRankStrategy(PlannedStrategy):
    """Holds the best-ranked stocks in equal weights; docs/backtest.md lists the options."""

    options_type = TopRankOptions

    def __init__(self, signal: pd.Series | pd.DataFrame, **options: Any) -> None:
        self.options = self.options_type.parse(type(self).__name__, options)
        super().__init__(signal, self.options.rebalance)
        self._has_warned = False

    def compute_rebalance(self, day: int, scores: pd.Series, account: AccountSnapshot) -> Rebalance:
        selected = self.options.select_stocks(scores.index.tolist(), account.shares)
        changes, unaffordable_codes = compute_equal_weight_changes(selected, account, self.options.invested)
        if len(unaffordable_codes) > _MAX_UNAFFORDABLE_SHARE * len(selected) and not self._has_warned:
            self._has_warned = True
            log_info(
                f"The account is too small for this portfolio: on {self.dates[day]} one lot exceeds the target weight "
                f"of {len(unaffordable_codes)} of {len(selected)} stocks ({format_names(unaffordable_codes, 3)}), "
                "which are not bought. Raise `account` or lower `topk`."
            )
        return Rebalance(changes)
