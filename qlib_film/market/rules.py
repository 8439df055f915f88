"""The exchanges' trading rules, by board and date."""

import numpy as np

from qlib_film.market.codes import is_chinext, is_star

CHINEXT_REFORM = np.datetime64("2020-08-24")
MAIN_BOARD_REFORM = np.datetime64("2023-04-10")
ST_LIMIT_WIDENED = np.datetime64("2026-07-06")
FIRST_DAY_LIMIT_START = np.datetime64("2014-01-01")
BOARD_LOT, STAR_MINIMUM = 100, 200
NARROW_LIMIT = 0.05
# A listing's first day, until its board's reform: 20% in the opening auction, then 20% of the opening price.
FIRST_DAY_RISE, FIRST_DAY_FALL = 0.44, 0.36

# Rows of (effective date, rate on purchases, rate on sales).
STAMP_DUTY = (
    ("1990-01-01", 0.002, 0.002),
    ("2005-01-24", 0.001, 0.001),
    ("2007-05-30", 0.003, 0.003),
    ("2008-04-24", 0.001, 0.001),
    ("2008-09-19", 0.0, 0.001),
    ("2023-08-28", 0.0, 0.0005),
)


def get_stamp_duty(days: np.ndarray) -> np.ndarray:
    """Return the rates on purchases and on sales, shape (days, 2)."""
    effective_dates = np.array([row[0] for row in STAMP_DUTY], "datetime64[D]")
    return np.array([row[1:] for row in STAMP_DUTY])[np.searchsorted(effective_dates, days, side="right") - 1]


def _is_beijing(code: str) -> bool:
    return code.startswith("BJ")


def get_price_limit(code: str, days: np.ndarray, is_st: np.ndarray) -> np.ndarray:
    """Return the largest relative price change allowed on each of `days`."""
    if _is_beijing(code):
        return np.full(len(days), 0.30)
    main_board = np.where((is_st == 1) & (days < ST_LIMIT_WIDENED), NARROW_LIMIT, 0.10)
    return np.where(is_star(code) | (is_chinext(code) & (days >= CHINEXT_REFORM)), 0.20, main_board)


def count_unlimited_days(code: str, listing_date: np.datetime64) -> int:
    """Return the number of days from a listing on which `get_price_limit` does not apply."""
    reform_date = CHINEXT_REFORM if is_chinext(code) else MAIN_BOARD_REFORM
    return 5 if not _is_beijing(code) and (is_star(code) or listing_date >= reform_date) else 1


def has_first_day_limit(code: str, listing_date: np.datetime64) -> bool:
    """Return whether FIRST_DAY_RISE and FIRST_DAY_FALL, relative to the issue price, apply on the listing day."""
    is_unreformed = not _is_beijing(code) and count_unlimited_days(code, listing_date) == 1
    return bool(is_unreformed and listing_date >= FIRST_DAY_LIMIT_START)


def round_to_cents(price: np.ndarray) -> np.ndarray:
    """Round half up, as the exchanges do."""
    return np.floor(price * 100 + 0.5 + 1e-6) / 100


def get_lot_rule(code: str) -> tuple[int, int]:
    """Return the minimum order size and the increment above it, in shares."""
    if is_star(code):
        return STAR_MINIMUM, 1
    return BOARD_LOT, 1 if _is_beijing(code) else BOARD_LOT


def round_down_to_lots(code: str, shares: float) -> int:
    """Return the largest valid order size that does not exceed `shares`.

    >>> [round_down_to_lots(*order) for order in [("SH600000", 250), ("SH688111", 250.5), ("SH688111", 199)]]
    [200, 250, 0]
    """
    minimum, increment = get_lot_rule(code)
    whole_shares = int(shares + 0.01)  # Tolerates the rounding error of a float32 adjustment factor.
    return whole_shares // increment * increment if whole_shares >= minimum else 0


def split_order(code: str, shares: int, date: np.datetime64) -> list[int]:
    """Split an order into sizes within the board's maximum for a limit order. An odd lot is in the last part.

    >>> split_order("SH688111", 200_050, np.datetime64("2024-01-02"))
    [100000, 99850, 200]
    """
    maximum = 100_000 if is_star(code) else 300_000 if is_chinext(code) and date >= CHINEXT_REFORM else 1_000_000
    full_count, remainder = divmod(shares, maximum)
    sizes = [maximum] * full_count + [remainder] * bool(remainder)
    minimum = get_lot_rule(code)[0]
    if full_count and 0 < remainder < minimum:
        shortfall = minimum - remainder if get_lot_rule(code)[1] == 1 else minimum
        sizes[-2:] = [maximum - shortfall, remainder + shortfall]
    return sizes
