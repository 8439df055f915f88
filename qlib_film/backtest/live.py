"""The next trading day's orders for a real account, from the code that plans the backtest's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from qlib_film.backtest.config import PortfolioConfig
from qlib_film.backtest.strategy import Plan
from qlib_film.console import log_info
from qlib_film.errors import InputError, format_names
from qlib_film.market.quotes import Quotes
from qlib_film.market.reader import QlibDataReader
from qlib_film.market.rules import split_order
from qlib_film.portfolio.orders import AccountSnapshot, PlannedOrder, PlanState
from qlib_film.portfolio.schedule import Sampling, build_extended_dates, build_schedule, list_sampled_days


@dataclass(frozen=True)
class OrderPlan:
    """The orders for the next trading day, and the `state` to pass to the next call.

    `next_rebalance_date` is the first later day on which a rebalance is dealt, or None if none is scheduled within a
    year. `strategy_artifacts` holds an optimiser's forecast and relaxations.
    """

    orders: pd.DataFrame
    is_rebalance: bool
    next_rebalance_date: pd.Timestamp | None
    state: PlanState
    strategy_artifacts: dict[str, pd.DataFrame]


def _build_live_schedule(config: PortfolioConfig, reader: QlibDataReader, sampling: Sampling) -> dict[int, int]:
    dates = build_extended_dates(reader)
    return build_schedule(dates, list_sampled_days(dates, sampling), config.frequency)


def find_signal_day(
    portfolio_config: dict[str, Any],
    reader: QlibDataReader,
    day: int,
    *,
    sampling: Sampling = 1,
    force_rebalance: bool = False,
) -> int | None:
    """Return the day whose scores `plan_next_orders` needs, or None if no rebalance is due after `day`."""
    schedule = _build_live_schedule(PortfolioConfig.parse(portfolio_config), reader, sampling)
    return day if force_rebalance else schedule.get(day)


def _select_scores(scores: pd.Series, reader: QlibDataReader, signal_day: int | None) -> pd.Series:
    if signal_day is None:
        return scores.iloc[:0]
    selected = scores[scores.index.get_level_values("datetime") == pd.Timestamp(reader.days[signal_day])]
    if not np.isfinite(selected).any():
        raise InputError(f"The rebalance needs the scores of {reader.days[signal_day]}, and there are none.")
    return selected


def _drop_stale_orders(state: PlanState, reader: QlibDataReader, day: int, schedule: dict[int, int]) -> PlanState:
    """A rebalance that was due after `state.date` supersedes the orders that were open then."""
    state_day = int(np.searchsorted(reader.days, np.datetime64(state.date)))
    if state_day >= day or reader.days[state_day] != np.datetime64(state.date):
        raise InputError(f"The previous plan is dated {state.date}; expected a trading day before {reader.days[day]}.")
    if any(skipped_day in schedule for skipped_day in range(state_day + 1, day)):
        return state.model_copy(update={"open_orders": {}})
    return state


def _check_prices(quotes: Quotes, account: AccountSnapshot, date: np.datetime64) -> None:
    root = quotes.reader.root
    if unknown_codes := [code for code in account.shares if math.isnan(account.prices[code])]:
        raise InputError(
            f"The holdings include {format_names(unknown_codes)}, for which {root} has no prices up to {date}. "
            "Remove those rows."
        )


def _check_exact_prices(quotes: Quotes, codes: list[str]) -> None:
    if inexact_codes := [code for code in codes if not quotes.is_exact[quotes.rows[code]]]:
        raise InputError(
            f"An order list needs exact raw prices, and {quotes.reader.root} has only adjusted ones for "
            f"{format_names(inexact_codes)}. Download or convert unadjusted bars (adjustflag 3)."
        )


def _log_restrictions(plan: Plan, account: AccountSnapshot, date: np.datetime64) -> None:
    if suspended_codes := [code for code in account.shares if code not in account.trading_codes]:
        log_info(f"No orders for {format_names(suspended_codes)}, which did not trade on {date}.")
    open_orders = plan.state.open_orders
    if capped_codes := [
        code for code, order in open_orders.items() if -order.change > account.get_sellable_shares(code)
    ]:
        log_info(f"The sales of {format_names(capped_codes)} are limited to the sellable shares in the holdings.")


def _format_orders(plan: Plan, reader: QlibDataReader, trade_date: np.datetime64) -> pd.DataFrame:
    rows = [
        order._replace(shares=shares, value=shares * order.price, cost=order.cost * shares / order.shares)
        for order in plan.orders
        for shares in split_order(order.instrument, order.shares, trade_date)
    ]
    orders = pd.DataFrame(rows, columns=list(PlannedOrder._fields)).astype({"rank": "Int64"})
    names = reader.security_names
    orders.insert(orders.columns.get_loc("rank"), "name", [names.get(code, "") for code in orders["instrument"]])
    return orders.round({"price": 2, "value": 2, "cost": 2, "current_weight": 6, "target_weight": 6})


def plan_next_orders(
    portfolio_config: dict[str, Any],
    scores: pd.Series,
    holdings: Mapping[str, float],
    cash: float,
    reader: QlibDataReader,
    day: int,
    *,
    sampling: Sampling = 1,
    sellable: Mapping[str, float] | None = None,
    state: PlanState | None = None,
    force_rebalance: bool = False,
    topk: int | None = None,
) -> OrderPlan:
    """Return the orders that the backtest would send after the close of `day` with these `holdings` and `cash`.

    `portfolio_config` is PortAnaRecord's `config`, and `sampling` the handler's option. `scores` is indexed by
    datetime and instrument, and must contain `find_signal_day`'s result. `state` comes from the previous plan, and
    is needed only to carry over unfilled orders and to count holding periods.
    """
    config = PortfolioConfig.parse(portfolio_config, **({"topk": topk} if topk else {}))
    schedule = _build_live_schedule(config, reader, sampling)
    strategy = config.create_strategy(_select_scores(scores, reader, day if force_rebalance else schedule.get(day)))
    state = _drop_stale_orders(state, reader, day, schedule) if state else None
    open_orders = state.open_orders if state else {}
    first_day = int(np.searchsorted(reader.days, np.datetime64(state.date))) if state and open_orders else day
    quotes = Quotes(reader, sorted({*strategy.list_codes(reader), *holdings, *open_orders}), range(first_day, day + 1))
    signal_days = list_sampled_days(build_extended_dates(reader), sampling)
    strategy.bind_market(quotes, config.exchange, range(day + 1, day + 2), signal_days)

    account = strategy.take_snapshot(day, holdings, cash, sellable or {})
    _check_prices(quotes, account, reader.days[day])
    _check_exact_prices(quotes, list(account.shares))
    plan = strategy.plan_orders(day, account, state, force_rebalance)
    _check_exact_prices(quotes, list(plan.state.open_orders))
    _log_restrictions(plan, account, reader.days[day])
    dates = strategy.dates
    next_day = min((planning_day for planning_day in schedule if day < planning_day < len(dates) - 1), default=None)
    next_date = None if next_day is None else pd.Timestamp(dates[next_day + 1])
    orders = _format_orders(plan, reader, dates[day + 1])
    return OrderPlan(orders, plan.is_rebalance, next_date, plan.state, strategy.get_artifacts())
