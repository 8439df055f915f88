"""The output of one backtest."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from qlib_film.market.quotes import Quotes

# Marks a run whose benchmark includes dividends and starts at the first fill.
BACKTEST_TAG, BACKTEST_KIND = "qlib_film.backtest", "total_return"


def compute_fill_rate(execution: pd.DataFrame) -> float:
    """Return the filled share of the ordered value in `BacktestResult.execution`, or NaN without orders."""
    ordered_value = execution["ordered_value"].sum()
    return execution["filled_value"].sum() / ordered_value if ordered_value else np.nan


@dataclass(frozen=True)
class BacktestResult:
    """`report`, `positions` and `indicator` are Qlib's. `orders` and `trades` are dated by the day of dealing."""

    report: pd.DataFrame
    positions: dict[pd.Timestamp, Any]
    indicator: Any
    orders: pd.DataFrame
    trades: pd.DataFrame
    benchmark: dict[str, str | None]
    strategy_artifacts: dict[str, pd.DataFrame]
    quotes: Quotes

    def get_holdings(self, date: Any) -> tuple[dict[str, int], float]:
        """Return the whole shares held and the cash at the close of `date`."""
        position, quotes = self.positions[pd.Timestamp(date)], self.quotes
        factors = quotes.factor[:, quotes.get_column(pd.Timestamp(date))]
        amounts = position.get_stock_amount_dict()
        return {
            code: round(amount * factors[quotes.rows[code]]) for code, amount in amounts.items()
        }, position.get_cash()

    def list_suspended_holdings(self) -> list[str]:
        """Return the holdings that have no bar on the last day."""
        held_codes = self.get_holdings(self.report.index[-1])[0]
        return sorted(code for code in held_codes if not self.quotes.is_trading[self.quotes.rows[code], -1])

    @cached_property
    def weights(self) -> pd.DataFrame:
        """Each holding's share of the account at the close, shape (days, codes ever held)."""
        codes = sorted(set(self.trades["instrument"]))
        columns = {code: column for column, code in enumerate(codes)}
        weights = np.zeros((len(self.report), len(codes)), np.float32)
        for row, position in zip(weights, self.positions.values(), strict=True):
            held_codes = position.get_stock_list()
            row[[columns[code] for code in held_codes]] = [position.get_stock_weight(code) for code in held_codes]
        return pd.DataFrame(weights, self.report.index, pd.Index(codes, name="instrument"))

    @cached_property
    def execution(self) -> pd.DataFrame:
        """Daily cash share, holding count, costs, and ordered and filled value at the planning prices."""
        keys = ["date", "instrument", "side"]
        fills = self.trades[[*keys, "shares"]].rename(columns={"shares": "filled_shares"})
        orders = self.orders.merge(fills.astype(self.orders[keys].dtypes), how="left", on=keys)
        filled_shares = np.minimum(orders["filled_shares"].astype(float).fillna(0), orders["shares"])
        values = pd.DataFrame({"ordered_value": orders["value"], "filled_value": filled_shares * orders["price"]})
        execution = values.astype(float).groupby(orders["date"]).sum().reindex(self.report.index, fill_value=0.0)
        return execution.assign(
            cash_share=self.report["cash"] / self.report["account"],
            holding_count=(self.weights > 0).sum(axis=1),
            cost=np.diff(self.report["total_cost"], prepend=0),
        )

    @property
    def fill_rate(self) -> float:
        return compute_fill_rate(self.execution)
