"""A market with a known factor structure and a known index, written directly in Qlib's format."""

from dataclasses import dataclass

import numpy as np

from qlib_film.market.reader import QlibDataReader

INDEX_CODE = "SH000300"


@dataclass
class PlantedMarket:
    """Arrays are (codes, days). The index holds `index_shares` of each member."""

    codes: list
    days: np.ndarray
    fields: dict
    is_member: np.ndarray
    index_shares: np.ndarray
    raw_close: np.ndarray
    specific_volatility: np.ndarray

    @property
    def index_weights(self):
        values = self.is_member * self.index_shares[:, None] * self.raw_close
        return values / values.sum(axis=0)

    @property
    def index_close(self):
        shares = (self.is_member * self.index_shares[:, None])[:, 1:]
        growth = (shares * self.raw_close[:, 1:]).sum(axis=0) / (shares * self.raw_close[:, :-1]).sum(axis=0)
        return 1000 * np.append(1, growth.cumprod())

    def write(self, root, stop=None, omitted=()):
        """Write the days before `stop`, without the fields or the index named in `omitted`, and return a reader."""
        days = self.days[:stop]
        for name in ("calendars", "instruments"):
            (root / name).mkdir(parents=True, exist_ok=True)
        (root / "calendars/day.txt").write_text("\n".join(map(str, days)))
        series = {(INDEX_CODE, "close"): self.index_close}
        series |= {(code, name): rows[i] for name, rows in self.fields.items() for i, code in enumerate(self.codes)}
        for (code, name), values in series.items():
            if code not in omitted and name not in omitted:
                path = root / f"features/{code.lower()}/{name}.day.bin"
                path.parent.mkdir(parents=True, exist_ok=True)
                np.append(0, values[:stop]).astype("<f4").tofile(path)
        for name, mask in {"all": np.isfinite(self.fields["close"]), "csi300": self.is_member}.items():
            spans = {code: days[row[:stop]] for code, row in zip(self.codes, mask, strict=True)}
            lines = [f"{code}\t{dates[0]}\t{dates[-1]}\n" for code, dates in spans.items() if len(dates)]
            (root / f"instruments/{name}.txt").write_text("".join(lines))
        return QlibDataReader(root)


def make_planted_market(stock_count=120, day_count=800, seed=0):
    """Stock 0 is suspended on days 600 to 619 and stock 1 lists on day 700; neither is ever a member.

    Stocks 2 to 41 are the members until day 500, when 42 to 45 replace 2 to 5. Every stock pays 2% a year.
    """
    random, shape = np.random.default_rng(seed), (stock_count, day_count)
    industries = np.arange(stock_count) % 4
    specific_volatility = random.uniform(0.01, 0.03, stock_count)
    returns = random.normal(0, 0.012, day_count) + random.normal(0, 0.006, (4, day_count))[industries]
    returns += specific_volatility[:, None] * random.standard_normal(shape)
    close = 10 * (1 + returns).cumprod(axis=1)
    factor = 1.02 ** ((np.arange(day_count) + random.integers(0, 240, (stock_count, 1))) // 240)
    raw_close, float_shares = close / factor, np.exp(random.normal(20, 0.7, stock_count))
    turn = np.exp(random.normal(0, 0.4, (stock_count, 1)) + random.normal(0, 0.2, shape))
    fields = {
        "change": returns,
        "close": close,
        "factor": factor,
        "turn": turn,
        "volume": turn / 100 * float_shares[:, None] / factor,
    }
    fields |= {
        "industry": industries[:, None] + np.zeros(shape),
        "pb_mrq": raw_close / random.uniform(2, 8, (shape[0], 1)),
    }
    for values in fields.values():
        values[0, 600:620] = values[1, :700] = np.nan
    is_member = np.zeros(shape, bool)
    is_member[2:42, :500] = is_member[6:46, 500:] = True
    codes = [f"SH{600000 + number}" for number in range(stock_count)]
    days = np.busday_offset("2016-01-04", np.arange(day_count))
    index_shares = float_shares * random.uniform(0.2, 1, stock_count)
    return PlantedMarket(codes, days, fields, is_member, index_shares, raw_close, specific_volatility)


def assert_snapshots_equal(actual, expected):
    for name, values in vars(expected).items():
        np.testing.assert_array_equal(getattr(actual, name), values, err_msg=name)
