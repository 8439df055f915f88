"""A small seeded market in BaoStock's layout, with a signal that needs both prices and fundamentals.

Each stock has a latent activity, observed through turnover, and a latent quality, observed through reports. Its drift
is their product: high turnover predicts a rise after a good report, and a fall after a bad one.
"""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl

from qlib_film.errors import InputError
from qlib_film.market import rules
from qlib_film.market.codes import format_baostock_code

MIN_STOCKS, MAX_STOCKS = 20, 2000
DRIFT, VOLATILITY, REVERSAL = 0.005, 0.018, 0.1
INDICES = ("sh.000001", "sh.000300", "sh.000903", "sh.000905")
_HOLIDAYS = ((1, 1, 1), (2, 10, 7), (5, 1, 3), (10, 1, 7))  # Month, first day and length.
_INDUSTRIES = ("C27 Medicine", "C39 Electronics", "D44 Power", "J66 Banking", "K70 Property")


@dataclass(frozen=True)
class SimulatedMarket:
    """Tables with BaoStock's column names. `members` holds each index's snapshots."""

    bars: pl.DataFrame
    profit: pl.DataFrame
    calendar: pl.DataFrame
    securities: pl.DataFrame
    industry: pl.DataFrame
    members: dict[str, pl.DataFrame]

    def write(self, out: Path) -> None:
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise InputError(f"{out} is not empty. Give the simulated market a new directory.")
        tables = {f"daily/{code}": rows for (code,), rows in self.bars.partition_by("code", as_dict=True).items()}
        tables |= {f"members/{name}": rows for name, rows in self.members.items()}
        tables |= {name: getattr(self, name) for name in ("profit", "calendar", "securities", "industry")}
        for name, rows in tables.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            rows.write_csv(out / f"{name}.csv")


def _make_calendar(first_year: int, last_year: int) -> tuple[np.ndarray, np.ndarray]:
    """Every date, and whether the exchange is open on it."""
    dates = np.arange(str(date(first_year, 1, 1)), str(date(last_year + 1, 1, 1)), dtype="datetime64[D]")
    years = range(first_year, last_year + 1)
    closed = [np.datetime64(date(y, month, day)) + n for y in years for month, day, k in _HOLIDAYS for n in range(k)]
    return dates, np.is_busday(dates, holidays=closed)


def _draw_autoregressive(random: np.random.Generator, shape: tuple[int, int], persistence: float) -> np.ndarray:
    """Standard normal AR(1) series along the first axis, with the coefficient `persistence`."""
    values = random.standard_normal(shape)
    for step in range(1, len(values)):
        values[step] = persistence * values[step - 1] + (1 - persistence**2) ** 0.5 * values[step]
    return values


class _Simulation:
    """Arrays are (days, stocks) or (quarters, stocks)."""

    def __init__(self, stocks: int, days: np.ndarray, seed: int) -> None:
        self.random, self.days, self.shape = np.random.default_rng(seed), days, (len(days), stocks)
        boards = (("SH", 600000), ("SZ", 1), ("SH", 603000), ("SZ", 300001))
        self.codes = [f"{boards[n % 4][0]}{boards[n % 4][1] + n // 4:06d}" for n in range(stocks)]
        self.names = np.array([format_baostock_code(code) for code in self.codes])
        self.shares = np.exp(self.random.normal(20, 0.7, stocks)).round(-4)
        self._draw_listing_periods()
        self._draw_reports()

    def _draw_listing_periods(self) -> None:
        (n_days, stocks), random = self.shape, self.random
        day, stock = np.arange(n_days)[:, None], np.arange(stocks)
        self.first = np.where(stock % 10 == 7, random.integers(n_days // 10, n_days * 3 // 4, stocks), 0)
        self.last = np.where(stock % 20 == 9, random.integers(n_days // 2, n_days - 20, stocks), n_days - 1)
        self.delisted = self.last < n_days - 1
        self.listed = (day >= self.first) & (day <= self.last)
        spell = np.where(stock % 12 == 5, random.integers(0, n_days, stocks), -n_days)
        self.is_st = ((day >= spell) & (day < spell + 120)) | (self.delisted & (day > self.last - 150))
        self.traded = self.listed & ~(self.delisted & (day == self.last))
        for start, stock_index in np.argwhere(random.random(self.shape) < 0.002):
            self.traded[start + 1 : start + 2 + int(random.exponential(6)), stock_index] = False
        self.traded[self.first, stock] = True

    def _draw_reports(self) -> None:
        first, last = self.days[[0, -1]].astype("datetime64[Y]")
        months = np.arange((first - 1).astype("datetime64[M]") + 3, (last + 1).astype("datetime64[M]") + 1, 3)
        self.periods = months.astype("datetime64[D]") - 1
        shape = len(self.periods), self.shape[1]
        self.quality = _draw_autoregressive(self.random, shape, 0.8)
        # An annual report takes longer, and a late one comes after the next quarter's.
        delay = self.random.integers(15, 31, shape) + np.tile([0, 25, 0, 75], shape[0] // 4)[:, None]
        self.published = self.periods[:, None] + delay + 60 * (self.random.random(shape) < 0.03)
        self.known = np.zeros(self.shape, int)
        for quarter, published in enumerate(self.published):
            self.known[self.days[:, None] >= published] = quarter

    def _expand_to_days(self, quarterly: np.ndarray) -> np.ndarray:
        return np.take_along_axis(quarterly, self.known, axis=0)

    def make_profit(self) -> pl.DataFrame:
        roe = 0.03 + 0.01 * self.quality
        to_date = roe.reshape(-1, 4, self.shape[1]).cumsum(axis=1).reshape(roe.shape)
        columns = {
            "code": self.names,
            "pubDate": self.published,
            "statDate": self.periods[:, None],
            "roeAvg": to_date.round(6),
            "npMargin": (0.12 + 0.04 * self.quality).round(6),
            "gpMargin": (0.3 + 0.06 * self.quality + self.random.normal(0, 0.03, roe.shape)).round(6),
            "netProfit": (to_date * 5 * self.shares).round(2),
            "epsTTM": (20 * roe).round(6),
            "totalShare": self.shares,
        }
        lead = np.timedelta64(365, "D")
        return _make_long_table(
            columns, (self.published >= self.days[self.first] - lead) & (self.published <= self.days[self.last])
        )

    def _draw_prices(self, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Close, preclose and the day's lowest and highest allowed prices."""
        limit = np.stack(
            [rules.get_price_limit(c, self.days, st) for c, st in zip(self.codes, self.is_st.T, strict=True)], 1
        )
        events = self.random.random(self.shape)
        close, preclose, floor, ceiling = np.empty((4, *self.shape))
        price = self.random.uniform(8, 30, self.shape[1]).round(2)
        for day, traded in enumerate(self.traded):
            split = (price > 40) & (events[day] < 0.03)
            reduced = np.where(split, price / 2, np.where(events[day] < 0.004, price * 0.98, price))
            preclose[day] = np.where(traded, rules.round_to_cents(reduced), price)
            floor[day], ceiling[day] = (
                rules.round_to_cents(preclose[day] * (1 + side * limit[day])) for side in (-1, 1)
            )
            unlimited = rules.round_to_cents(np.maximum(preclose[day] * (1 + moves[day]), 1))
            price = close[day] = np.where(traded, unlimited.clip(floor[day], ceiling[day]), price)
        return close, preclose, floor, ceiling

    def draw_bars(self) -> pl.DataFrame:
        random, traded = self.random, self.traded
        activity, quality = _draw_autoregressive(random, self.shape, 0.99), self._expand_to_days(self.quality)
        shocks = VOLATILITY * random.standard_t(5, self.shape) * 0.8
        moves = shocks + random.normal(0.0005, 0.01, (self.shape[0], 1))
        moves[1:] += (DRIFT * np.tanh(2 * activity) * np.tanh(2 * quality) - REVERSAL * shocks)[:-1]
        close, preclose, floor, ceiling = self._draw_prices(moves)

        def clip_to_limits(price: np.ndarray) -> np.ndarray:
            return np.where(traded, rules.round_to_cents(price).clip(floor, ceiling), close)

        open_ = clip_to_limits(preclose * (1 + random.normal(0, 0.005, self.shape)))
        high = clip_to_limits(np.maximum(open_, close) * (1 + random.exponential(0.006, self.shape)))
        low = clip_to_limits(np.minimum(open_, close) * (1 - random.exponential(0.006, self.shape)))
        turn = np.exp(0.5 + 0.6 * activity + random.normal(0, 0.15, self.shape))
        volume = (turn / 100 * self.shares).round(-2) * traded
        columns = {"date": self.days[:, None], "code": self.names, "open": open_, "high": high, "low": low}
        columns |= {"close": close, "preclose": preclose, "volume": volume.astype(int)}
        columns |= {"amount": (volume * (open_ + high + low + close) / 4).round(2), "adjustflag": np.array(3)}
        columns |= {"turn": np.where(traded, turn, np.nan).round(4), "tradestatus": traded.astype(int)}
        columns["pctChg"] = (100 * (close / preclose - 1)).round(6)
        bases = {"peTTM": 0.6 + 0.2 * quality, "pbMRQ": 5, "psTTM": 4 + np.tanh(quality), "pcfNcfTTM": 0.8}
        columns |= {name: np.round(close / base, 4) for name, base in bases.items()} | {"isST": self.is_st.astype(int)}
        return _make_long_table(columns, self.listed)

    def draw_snapshots(self) -> dict[str, pl.DataFrame]:
        """The largest firms, reviewed twice a year."""
        reviews = np.arange(0, self.shape[0], 122)
        size = np.log(self.shares) + 0.4 * _draw_autoregressive(self.random, (len(reviews), self.shape[1]), 0.8)
        listed = self.listed[reviews]
        size_rank = np.where(listed, -size, np.inf).argsort().argsort() / self.shape[1]
        columns = {"updateDate": self.days[reviews, None], "code": self.names, "code_name": np.array("Simulated")}
        bands = {"sz50": (0, 0.1), "csi100": (0, 0.3), "hs300": (0, 0.5), "zz500": (0.5, 0.9)}
        return {
            name: _make_long_table(columns, listed & (size_rank >= a) & (size_rank < b))
            for name, (a, b) in bands.items()
        }

    def make_securities(self) -> pl.DataFrame:
        out = np.where(self.delisted, self.days[self.last], np.datetime64("NaT"))
        columns = {"code": self.names, "code_name": "Simulated", "ipoDate": self.days[self.first], "outDate": out}
        return pl.DataFrame(columns | {"type": 1, "status": (~self.delisted).astype(int)})

    def draw_industries(self) -> pl.DataFrame:
        columns = {"updateDate": self.days[0].item(), "code": self.names, "code_name": "Simulated"}
        return pl.DataFrame(columns | {"industry": self.random.choice(_INDUSTRIES, self.shape[1])})


def _make_long_table(columns: dict[str, np.ndarray], kept: np.ndarray) -> pl.DataFrame:
    """A long table, stock by stock."""
    values = {name: np.broadcast_to(column, kept.shape).T[kept.T] for name, column in columns.items()}
    return pl.DataFrame(values, nan_to_null=True)


def _make_index_bars(bars: pl.DataFrame) -> pl.DataFrame:
    """Every index follows the mean return."""
    daily = bars.group_by("date").agg(pl.col("pctChg").mean().round(6), pl.col("volume", "amount").sum().round())
    level = (1000 * (1 + pl.col("pctChg") / 100).cum_prod()).round(3)
    daily = daily.sort("date").with_columns(preclose=level.shift(fill_value=1000), adjustflag=3, tradestatus=1, isST=0)
    daily = daily.with_columns(level.alias(name) for name in ("open", "high", "low", "close"))
    return pl.concat(daily.with_columns(code=pl.lit(code)) for code in INDICES)


def simulate(*, stocks: int = 120, first_year: int = 2009, last_year: int = 2021, seed: int = 0) -> SimulatedMarket:
    if not (MIN_STOCKS <= stocks <= MAX_STOCKS and 1991 <= first_year <= last_year <= first_year + 40 and seed >= 0):
        raise InputError(
            f"Simulate {MIN_STOCKS} to {MAX_STOCKS:,} stocks, up to 40 years from 1991 on, and a seed from 0."
        )
    dates, is_open = _make_calendar(first_year, last_year)
    simulation = _Simulation(stocks, dates[is_open], seed)
    bars = simulation.draw_bars()
    return SimulatedMarket(
        bars=pl.concat([bars, _make_index_bars(bars)], how="diagonal_relaxed"),
        profit=simulation.make_profit(),
        calendar=pl.DataFrame({"calendar_date": dates, "is_trading_day": is_open.astype(int)}),
        securities=simulation.make_securities(),
        industry=simulation.draw_industries(),
        members=simulation.draw_snapshots(),
    )
