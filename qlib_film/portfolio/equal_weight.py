"""An equal-weighted portfolio of the best-ranked stocks."""

from collections.abc import Collection, Sequence

from pydantic import Field, PositiveInt

from qlib_film.market.rules import round_down_to_lots
from qlib_film.options import Options
from qlib_film.portfolio.orders import AccountSnapshot
from qlib_film.portfolio.schedule import Frequency


class TopRankOptions(Options):
    fraction: float = Field(0.2, gt=0, le=1)
    topk: PositiveInt | None = None
    buffer: float = Field(0.0, ge=0)
    invested: float = Field(0.995, gt=0, le=1)
    rebalance: Frequency = "signal"

    def select_stocks(self, ranking: Sequence[str], held_codes: Collection[str]) -> list[str]:
        """Return the stocks to hold, best first. A holding is kept while it ranks within `buffer` beyond the cutoff."""
        stock_count = self.topk or max(int(len(ranking) * self.fraction), 1)
        candidates = ranking[: int(stock_count * (1 + self.buffer))]
        selected = set(sorted(candidates, key=lambda code: code not in held_codes)[:stock_count])
        return [code for code in candidates if code in selected]


def compute_equal_weight_changes(
    selected: list[str], account: AccountSnapshot, invested: float
) -> tuple[dict[str, float], list[str]]:
    """Return the share changes to equal weights, and the selected stocks whose minimum order exceeds that weight.

    The budget excludes what cannot be sold, and is shared among the selected stocks that are trading.
    """
    targets = [code for code in selected if code in account.trading_codes]
    target_set = set(targets)
    budget = account.cash
    for code, held in account.shares.items():
        if code in account.trading_codes:
            budget += (held if code in target_set else account.get_sellable_shares(code)) * account.prices[code]
    target_value = budget * invested / max(len(targets), 1)
    selected_set = set(selected)
    changes: dict[str, float] = {code: -held for code, held in account.shares.items() if code not in selected_set}
    changes |= {code: target_value / account.prices[code] - account.shares.get(code, 0) for code in targets}
    unaffordable = [c for c in targets if c not in account.shares and not round_down_to_lots(c, changes[c])]
    return changes, unaffordable
