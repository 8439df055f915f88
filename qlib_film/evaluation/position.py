"""Qlib's position, with a deterministic order of holdings and faster daily updates."""

import copy
import math
from typing import Any

from qlib.backtest.decision import Order
from qlib.backtest.position import Position

_ACCOUNT_KEYS = frozenset({"cash", "now_account_value", "cash_delay"})


class OrderedPosition(Position):
    def get_stock_list(self) -> list[str]:
        """Return the codes in insertion order. Qlib uses set order, which makes results depend on PYTHONHASHSEED."""
        return [key for key in self.position if key not in _ACCOUNT_KEYS]

    def calculate_stock_value(self) -> float:
        return sum(item["amount"] * item["price"] for key, item in self.position.items() if key not in _ACCOUNT_KEYS)

    def update_weight_all(self) -> None:
        total_value = self.calculate_value()
        for key, item in self.position.items():
            if key not in _ACCOUNT_KEYS:
                item["weight"] = item["amount"] * item["price"] / total_value

    def update_order(self, order: Order, trade_val: float, cost: float, trade_price: float) -> None:
        """Book a sale exactly. Qlib discards a remainder below 1e-5 of the holding, which can be a whole lot."""
        if order.direction == Order.BUY or "cash_delay" in self.position:
            super().update_order(order, trade_val, cost, trade_price)
            return
        stock, amount = self.position[order.stock_id], trade_val / trade_price
        if math.isclose(stock["amount"], amount, rel_tol=1e-12):
            del self.position[order.stock_id]
        else:
            stock["amount"] -= amount
        self.position["cash"] += trade_val - cost

    def __deepcopy__(self, memo: dict[int, Any]) -> "OrderedPosition":
        """Copy the two levels of dictionaries directly; the account stores a copy for every day."""
        duplicate = copy.copy(self)
        duplicate.position = {key: item if key in _ACCOUNT_KEYS else item.copy() for key, item in self.position.items()}
        return duplicate
