"""Qlib's exchange under A-share rules, and the view of it that a strategy has at the previous close."""

import math
from typing import Any, Literal

import pandas as pd
from pydantic import Field
from qlib.backtest.decision import Order
from qlib.backtest.exchange import Exchange
from qlib.backtest.position import BasePosition
from qlib.log import get_module_logger

from qlib_film.market import rules
from qlib_film.market.calendar import get_day_range
from qlib_film.market.quotes import Quotes
from qlib_film.market.reader import QlibDataReader
from qlib_film.portfolio.costs import Costs
from qlib_film.qlib_adapter import get_active_reader

TRADE_COLUMNS = ["date", "instrument", "side", "shares", "price", "value", "cost"]


class ExchangeOptions(Costs):
    deal_price: Literal["open", "close", "vwap"] = "close"
    max_volume_share: float | None = Field(0.1, gt=0, le=1)
    delisting_recovery: float = Field(1.0, gt=0, le=1)


class _QuoteExchange(Exchange):
    """Qlib's exchange interface on `Quotes`. Amounts and prices are adjusted, as in Qlib's positions."""

    def __init__(self, quotes: Quotes, costs: Costs) -> None:
        # Exchange.__init__ is skipped: it would load the same prices again, far more slowly.
        self.quotes, self.costs, self.codes, self.freq = quotes, costs, quotes.codes, "day"
        self.trade_unit, self.trade_w_adj_price = rules.BOARD_LOT, False
        self.open_cost = self.close_cost = costs.commission + costs.slippage
        self.min_cost = costs.min_commission
        self.logger = get_module_logger(type(self).__name__)

    def _locate_cell(self, code: str, date: pd.Timestamp) -> tuple[int, int]:
        return self.quotes.rows[code], self.quotes.get_column(date)

    def check_stock_suspended(self, stock_id: str, start_time: pd.Timestamp, end_time: pd.Timestamp) -> bool:
        is_known = stock_id in self.quotes.rows
        return not (is_known and self.quotes.is_trading.item(self._locate_cell(stock_id, start_time)))

    def get_quote_info(
        self, stock_id: str, start_time: pd.Timestamp, end_time: pd.Timestamp, field: str, method: Any = None
    ) -> Any:
        if stock_id not in self.quotes.rows:
            return None
        return self.quotes.get_adjusted_value(field, self._locate_cell(stock_id, start_time))

    def get_close(self, stock_id: str, start_time: pd.Timestamp, end_time: pd.Timestamp, method: Any = None) -> Any:
        return self.get_quote_info(stock_id, start_time, end_time, "$close")

    def get_volume(self, stock_id: str, start_time: pd.Timestamp, end_time: pd.Timestamp, method: Any = None) -> Any:
        return self.get_quote_info(stock_id, start_time, end_time, "$volume")

    def get_factor(self, stock_id: str, start_time: pd.Timestamp, end_time: pd.Timestamp) -> Any:
        return self.get_quote_info(stock_id, start_time, end_time, "$factor")

    def get_deal_price(
        self, stock_id: str, start_time: pd.Timestamp, end_time: pd.Timestamp, direction: Any = None, method: Any = None
    ) -> float:
        cell = self._locate_cell(stock_id, start_time)
        return self._get_price(cell) * self.quotes.factor.item(cell)

    def _get_price(self, cell: tuple[int, int]) -> float:
        return self.quotes.last_close.item(cell)

    def _get_volume_cap(self, cell: tuple[int, int]) -> float:
        return math.inf

    def _compute_cost(self, cell: tuple[int, int], value: float, duty_rate: float) -> float:
        return self.costs.compute_cost(value, duty_rate)

    def deal_order(
        self, order: Order, trade_account: Any = None, position: Any = None, dealt_order_amount: Any = None
    ) -> tuple[float, float, float]:
        """Fill what the rules allow, and return the value, the cost and the adjusted price."""
        order.deal_amount = 0.0
        if not self.check_order(order):
            return 0.0, 0.0, math.nan
        code, cell = order.stock_id, self._locate_cell(order.stock_id, order.start_time)
        position = trade_account.current_position if trade_account else position
        factor = order.factor = self.quotes.factor.item(cell)
        price, duty_rate = self._get_price(cell), self.quotes.duty_rates[cell[1]][order.direction == Order.SELL]
        available = max(self._get_volume_cap(cell) - (dealt_order_amount or {}).get(code, 0), 0)
        shares = min(order.amount, available) * factor
        held = position.get_stock_amount(code) * factor if position else math.inf
        # An odd lot may be sold only as the whole holding.
        shares = (
            held if order.direction == Order.SELL and shares > held - 0.5 else rules.round_down_to_lots(code, shares)
        )
        if order.direction == Order.BUY and position:
            shares = min(shares, self.costs.compute_affordable_shares(code, position.get_cash(), price, duty_rate))
        value = shares * price
        cost = self._compute_cost(cell, value, duty_rate)
        if value and position:
            cost = min(cost, position.get_cash() + value)
            (trade_account or position).update_order(order, value, cost, price * factor)
        order.deal_amount = shares / factor
        return value, cost, price * factor


class PlanningExchange(_QuoteExchange):
    """Answers every query about a later day with the close of `day`, so that a strategy cannot look ahead.

    Tomorrow's price limits and volume are unknown, so it applies neither.
    """

    day = 0

    def _locate_cell(self, code: str, date: pd.Timestamp) -> tuple[int, int]:
        return super()._locate_cell(code, min(date, pd.Timestamp(self.quotes.reader.days[self.day])))

    def check_stock_limit(
        self, stock_id: str, start_time: pd.Timestamp, end_time: pd.Timestamp, direction: int | None = None
    ) -> bool:
        return False


class AShareExchange(_QuoteExchange):
    """Daily trading with price limits, suspensions, board lots and costs; docs/backtest.md gives the rules."""

    def __init__(
        self,
        start_time: Any,
        end_time: Any,
        codes: str | list[str] = "all",
        *,
        reader: QlibDataReader | None = None,
        **options: Any,
    ) -> None:
        self.options = ExchangeOptions.parse(type(self).__name__, options)
        reader = reader or get_active_reader()
        codes = list(reader.read_pool(codes)) if isinstance(codes, str) else codes
        days = get_day_range(reader.days, start_time, end_time)
        super().__init__(Quotes(reader, codes, days, self.options.deal_price), self.options)
        self.start_time, self.end_time = start_time, end_time
        self._trades: list[tuple[Any, ...]] = []

    @property
    def trades(self) -> pd.DataFrame:
        """Every fill, in shares and yuan."""
        return pd.DataFrame(self._trades, columns=TRADE_COLUMNS)

    def check_stock_limit(
        self, stock_id: str, start_time: pd.Timestamp, end_time: pd.Timestamp, direction: int | None = None
    ) -> bool:
        quotes, cell = self.quotes, self._locate_cell(stock_id, start_time)
        if direction is not None:
            return not (quotes.can_buy if direction == Order.BUY else quotes.can_sell).item(cell)
        # Qlib's strategies omit the direction before a sale, and must be able to sell a delisted stock.
        return not (quotes.can_sell.item(cell) and (quotes.can_buy.item(cell) or quotes.is_delisted.item(cell)))

    def is_stock_tradable(
        self, stock_id: str, start_time: pd.Timestamp, end_time: pd.Timestamp, direction: int | None = None
    ) -> bool:
        return stock_id in self.quotes.rows and not self.check_stock_limit(stock_id, start_time, end_time, direction)

    def _get_price(self, cell: tuple[int, int]) -> float:
        recovery = self.options.delisting_recovery if self.quotes.is_delisted.item(cell) else 1
        return self.quotes.deal_price.item(cell) * recovery

    def _get_volume_cap(self, cell: tuple[int, int]) -> float:
        share = self.options.max_volume_share
        return volume * share if share and math.isfinite(volume := self.quotes.volume.item(cell)) else math.inf

    def _compute_cost(self, cell: tuple[int, int], value: float, duty_rate: float) -> float:
        return 0.0 if self.quotes.is_delisted.item(cell) else super()._compute_cost(cell, value, duty_rate)

    def create_write_offs(
        self, position: BasePosition, start_time: pd.Timestamp, end_time: pd.Timestamp
    ) -> list[Order]:
        """Return an order that removes each delisted holding."""
        is_delisted, rows = self.quotes.is_delisted[:, self.quotes.get_column(start_time)].tolist(), self.quotes.rows
        return [
            Order(code, position.get_stock_amount(code), Order.SELL, start_time, end_time)
            for code in position.get_stock_list()
            if is_delisted[rows[code]]
        ]

    def deal_order(
        self, order: Order, trade_account: Any = None, position: Any = None, dealt_order_amount: Any = None
    ) -> tuple[float, float, float]:
        value, cost, price = super().deal_order(order, trade_account, position, dealt_order_amount)
        # Without an account, a strategy is simulating an order on a copy of its position.
        if value and trade_account:
            is_delisted = self.quotes.is_delisted.item(self._locate_cell(order.stock_id, order.start_time))
            side = "delisted" if is_delisted else "buy" if order.direction == Order.BUY else "sell"
            shares = round(order.deal_amount * order.factor, 4)
            self._trades.append((order.start_time, order.stock_id, side, shares, price / order.factor, value, cost))
        return value, cost, price
