"""Separate cash dividends from bonus issues, which the adjustment factor combines."""

import numpy as np

from qlib_film.market.reader import QlibDataReader

# A rise of the adjustment factor from MIN_BONUS_RATIO up is a bonus issue, in multiples of BONUS_STEP shares a share,
# with a cash dividend as the remainder. Yahoo's factors, which Qlib's own data has, contain dividends only.
MIN_BONUS_RATIO, MIN_FOREIGN_BONUS_RATIO, BONUS_STEP, MAX_YIELD_WITH_BONUS = 1.095, 1.195, 0.05, 0.03


def get_min_bonus_ratio(reader: QlibDataReader) -> float:
    return MIN_BONUS_RATIO if reader.manifest else MIN_FOREIGN_BONUS_RATIO


def compute_dividend_yields(factor_ratios: np.ndarray, min_bonus_ratio: float = MIN_BONUS_RATIO) -> np.ndarray:
    """Return the cash dividend, as a share of the previous close, in each daily ratio of the adjustment factor.

    >>> compute_dividend_yields(np.array([1, 10 / 9.8, 2, 13 / 9.9, 0.5])).round(4).tolist()
    [0.0, 0.02, 0.0, 0.01, 0.0]
    """
    share_ratios = np.floor(factor_ratios / BONUS_STEP + 0.1).clip(min=1) * BONUS_STEP
    with_bonus = (1 - share_ratios / factor_ratios).clip(0, MAX_YIELD_WITH_BONUS)
    is_cash_only = np.abs(np.log(factor_ratios)) < np.log(min_bonus_ratio)
    return np.where(is_cash_only, 1 - 1 / factor_ratios, np.where(factor_ratios > 1, with_bonus, 0))
