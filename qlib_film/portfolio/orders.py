"""From the share changes that a strategy requests to valid orders, and the carry-over of what remains unfilled."""

import datetime
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pydantic import BaseModel

from qlib_film.market.rules import round_down_to_lots
from qlib_film.portfolio.costs import Costs

# Cash that a rebalance leaves unspent because prices fell is invested once it exceeds this share of the account.
MIN_SURPLUS_SHARE = 0.01
# No price limit lets a purchase cost less than planned by more than this share of its value.
MAX_TOP_UP = 0.3
# A larger change of the adjustment factor changes the number of shares, and so the size of an open order.
MIN_SPLIT_RATIO = 1.1


@dataclass(frozen=True)
class AccountSnapshot:
    """An account and its prices at one close. Prices are in yuan; a suspended stock has its last close."""

    shares: dict[str, int]
    sellable: Mapping[str, int]
    cash: float
    prices: Mapping[str, float]
    trading_codes: Collection[str]
    costs: Costs
    buy_duty_rate: float
    sell_duty_rate: float

    @cached_property
    def total_value(self) -> float:
        return self.cash + sum(count * self.prices[code] for code, count in self.shares.items())

    def get_sellable_shares(self, code: str) -> int:
        held = self.shares.get(code, 0)
        return min(self.sellable.get(code, held), held)


class OpenOrder(NamedTuple):
    """A requested `change` in shares, negative to sell, of a position of `held` shares."""

    held: int
    change: int
    rank: int | None
    reason: str


class PlanState(BaseModel):
    """What the plan made at the close of `date` passes to the next plan.

    `cash_share` is the cash that a rebalance intended to keep, and None on other days. `entry_dates` is kept for
    strategies with a minimum holding period.
    """

    date: datetime.date
    open_orders: dict[str, OpenOrder] = {}
    cash_share: float | None = None
    entry_dates: dict[str, datetime.date] | None = None


class PlannedOrder(NamedTuple):
    instrument: str
    side: str
    shares: int
    price: float
    value: float
    cost: float
    rank: int | None
    current_weight: float
    target_weight: float
    reason: str


def round_change(code: str, change: float, held: int) -> int:
    """Round a signed change towards zero to a valid order size. Only the sale of a whole holding may be an odd lot."""
    if change > 0:
        return round_down_to_lots(code, change)
    return -held if -change > held - 0.5 else -round_down_to_lots(code, -change)


def _describe_change(held: int, change: int, rank: int | None) -> str:
    if change > 0:
        return "increase" if held else "entry"
    if -change < held:
        return "decrease"
    return "exit" if rank else "exit: no score"


def create_open_orders(
    changes: Mapping[str, float], account: AccountSnapshot, ranks: Mapping[str, int], reasons: Mapping[str, str]
) -> dict[str, OpenOrder]:
    """Round `changes` to valid sizes. `reasons` replaces the default description of an order."""
    orders = {}
    for code, requested in changes.items():
        held, rank = account.shares.get(code, 0), ranks.get(code)
        if change := round_change(code, requested, held):
            orders[code] = OpenOrder(held, change, rank, reasons.get(code) or _describe_change(held, change, rank))
    return orders


def compute_remaining_cash(orders: Mapping[str, OpenOrder], account: AccountSnapshot) -> float:
    """Return the cash left if `orders` fill at the snapshot's prices. A suspended stock's sale raises none."""
    return account.cash - sum(
        order.change * account.prices[code]
        for code, order in orders.items()
        if order.change > 0 or code in account.trading_codes
    )


def carry_over_orders(
    state: PlanState, account: AccountSnapshot, factor_ratios: Mapping[str, float]
) -> dict[str, OpenOrder]:
    """Return the unfilled part of each order in `state`, inferred from the change in holdings.

    `factor_ratios` is each stock's adjustment factor now, divided by its value on `state.date`.
    """
    orders = {}
    for code, order in state.open_orders.items():
        held, ratio = account.shares.get(code, 0), factor_ratios[code]
        requested = order.change * ratio if ratio > MIN_SPLIT_RATIO else order.change
        if order.change == -order.held:
            remainder = float(-held)
        else:
            unfilled = requested - (held - round(order.held * ratio))
            remainder = min(max(unfilled, min(requested, 0)), max(requested, 0))
        if change := round_change(code, remainder, held):
            orders[code] = OpenOrder(held, change, order.rank, "carried over")
    return orders if state.cash_share is None else _invest_surplus(orders, state, state.cash_share, account)


def _invest_surplus(
    orders: dict[str, OpenOrder], state: PlanState, cash_share: float, account: AccountSnapshot
) -> dict[str, OpenOrder]:
    """Enlarge a rebalance's purchases in proportion, if they cost much less than planned."""
    surplus = compute_remaining_cash(orders, account) - cash_share * account.total_value
    purchases = {code: order for code, order in state.open_orders.items() if order.change > 0}
    if not purchases or surplus < MIN_SURPLUS_SHARE * account.total_value:
        return orders
    scale = min(surplus / sum(order.change * account.prices[code] for code, order in purchases.items()), MAX_TOP_UP)
    enlarged = dict(orders)
    for code, order in purchases.items():
        unfilled = orders.get(code, OpenOrder(account.shares.get(code, 0), 0, order.rank, "surplus cash"))
        if change := round_down_to_lots(code, unfilled.change + order.change * scale):
            enlarged[code] = unfilled._replace(change=change)
    return enlarged


def select_executable_orders(orders: Mapping[str, OpenOrder], account: AccountSnapshot) -> list[PlannedOrder]:
    """Return the orders to send: sales first, none in a suspended stock, within the sellable shares and the cash."""
    planned, cash, costs = [], account.cash, account.costs
    for code, (held, change, rank, reason) in sorted(orders.items(), key=lambda item: item[1].change > 0):
        if code not in account.trading_codes:
            continue
        price = account.prices[code]
        if change > 0:
            side, duty_rate = "buy", account.buy_duty_rate
            shares = min(change, costs.compute_affordable_shares(code, cash, price, duty_rate))
        else:
            side, duty_rate = "sell", account.sell_duty_rate
            shares = -round_change(code, max(change, -account.get_sellable_shares(code)), held)
        if shares:
            value, share_weight = shares * price, price / account.total_value
            cost = costs.compute_cost(value, duty_rate)
            cash += (-value if change > 0 else value) - cost
            weights = held * share_weight, (held + change) * share_weight
            planned.append(PlannedOrder(code, side, shares, price, value, cost, rank, *weights, reason))
    return planned
