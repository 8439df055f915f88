"""Transaction costs."""

from pydantic import Field, NonNegativeFloat

from qlib_film.market.rules import round_down_to_lots
from qlib_film.options import Options


class Costs(Options):
    commission: float = Field(default=0.00025, ge=0, lt=0.1)
    min_commission: NonNegativeFloat = 5.0
    slippage: float = Field(default=0.0005, ge=0, lt=0.1)
    stamp_duty: bool = True

    def compute_cost(self, value: float, duty_rate: float) -> float:
        """Return the cost in yuan of one order worth `value` yuan."""
        if not value:
            return 0.0
        commission = max(value * self.commission, self.min_commission)
        return commission + value * (self.slippage + duty_rate * self.stamp_duty)

    def compute_affordable_shares(self, code: str, cash: float, price: float, duty_rate: float) -> int:
        """Return the largest valid order whose value and cost do not exceed `cash`."""
        gross = 1 + self.slippage + duty_rate * self.stamp_duty
        value = min(cash / (gross + self.commission), (cash - self.min_commission) / gross)
        return round_down_to_lots(code, max(value / price - 0.01, 0))
