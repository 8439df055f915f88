"""A small Qlib directory with gaps, ties, constant runs, zero volumes, late listings and delistings."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import activate_directory

DAY_COUNT, STOCK_COUNT = 160, 12
DATES = np.busday_offset("2020-01-06", np.arange(DAY_COUNT))


def _generate_fields(random, has_gaps):
    close = np.round(10 * np.exp(np.cumsum(random.normal(0, 0.02, DAY_COUNT))), 1)
    start = random.integers(DAY_COUNT - 8)
    close[start : start + 8] = close[start]
    open_ = close * random.uniform(0.97, 1.03, DAY_COUNT)
    fields = {
        "close": close,
        "open": open_,
        "high": np.maximum(open_, close) * random.uniform(1, 1.02, DAY_COUNT),
        "low": np.minimum(open_, close) * random.uniform(0.98, 1, DAY_COUNT),
        "vwap": (open_ + close) / 2,
        "volume": np.round(random.lognormal(10, 1, DAY_COUNT)) * (random.random(DAY_COUNT) > 0.02),
        "change": random.normal(0, 0.02, DAY_COUNT),
        "pe_ttm": random.uniform(5, 50, DAY_COUNT) * (random.random(DAY_COUNT) > 0.05),
    }
    is_suspended = random.random(DAY_COUNT) < 0.05
    start = random.integers(DAY_COUNT)
    is_suspended[start : start + 25] = True
    fields = {name: np.where(is_suspended & has_gaps, np.nan, values) for name, values in fields.items()}
    return fields | {"industry": np.where(random.random(DAY_COUNT) < 0.03, np.nan, random.integers(3))}


def write_directory(root, day_count=DAY_COUNT):
    """Write the first `day_count` days. The pool `some` has stocks that join and leave."""
    random, root = np.random.default_rng(0), Path(root)
    pools = {"all": [], "some": []}
    for number, code in enumerate([*(f"SH6000{number:02}" for number in range(STOCK_COUNT)), "SH000300"]):
        first, stop = {1: (37, DAY_COUNT), 2: (0, 120), 3: (90, 140)}.get(number, (0, DAY_COUNT))
        fields, stop = _generate_fields(random, 0 < number < STOCK_COUNT), min(stop, day_count)
        if first >= stop:
            continue
        (directory := root / "features" / code.lower()).mkdir(parents=True)
        for name, values in fields.items():
            np.append(first, values[first:stop]).astype("<f4").tofile(directory / f"{name}.day.bin")
        spans = {"all": (first, stop), "some": (max(first, 30 * (number % 3)), min(stop, 200 - 10 * number))}
        for name, (start, end) in spans.items():
            if number < STOCK_COUNT and start < end:
                pools[name].append(f"{code}\t{DATES[start]}\t{DATES[end - 1]}\n")
    files = {f"instruments/{name}.txt": lines for name, lines in pools.items()}
    for name, lines in (files | {"calendars/day.txt": [f"{date}\n" for date in DATES[:day_count]]}).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("".join(lines))
    return root


@pytest.fixture(scope="session")
def gapped_directory(tmp_path_factory):
    return write_directory(tmp_path_factory.mktemp("gapped"))


@pytest.fixture(scope="session")
def truncated_directory(tmp_path_factory):
    """The same data without the days from 101 on."""
    return write_directory(tmp_path_factory.mktemp("truncated"), 101)


@pytest.fixture
def gapped(gapped_directory):
    return activate_directory(gapped_directory)


@pytest.fixture
def read_wide(gapped):
    """Return a function that reads a field as a frame of days by stocks."""
    codes = list(gapped.read_pool("all"))
    return lambda field: pd.DataFrame(gapped.read_many(codes, field, 0, DAY_COUNT).T.astype(float), columns=codes)


_WINDOWED = "Mean Sum Std Var Max Min IdxMax IdxMin Med Mad Rank Count Delta Ref Slope Rsquare Resi WMA EMA Skew Kurt"
_QLIB_TEMPLATES = [
    *(f"{name}(X, N)" for name in _WINDOWED.split()),
    *("Quantile(X, N, 0.3)", "Corr(X, X, N)", "Cov(X, X, N)", "Abs(X)", "Sign(X)", "Log(Abs(X) + 1)", "(X) ** 2"),
    *("(X + X)", "(X - X)", "(X * 0.3)", "(X / X)", "Greater(X, X)", "Less(X, 10)", "Mean(X > X, N)"),
    *("If((X >= X) & (X != 10), X, 0.5)", "If(Not((X < X) | (X == 10)), 1, X)"),
]
_OWN_TEMPLATES = [
    *("CSRank(X)", "CSZScore(X)", "(X - CSMean(X))", "CSScale(X)", "CSResidual(X, X)", "CSResidual(X, X, $industry)"),
    *("GroupRank(X, $industry)", "GroupDemean(X, $industry)", "Traded(X)", "Traded(Mean(X, N))", "FullStd(X, N)"),
    *("Beta(X, Mask($change, 'SH000300'), N, 5)", "(X * Mean(CSMean(X), N))", "ValueWhen(X > X, X, N)", "(-X)"),
    *("DecayLinear(X, N)", "(X * $pe_ttm)", "(X + ret5)"),
]


@pytest.fixture(scope="session")
def generate_expression():
    """Return a function that draws an expression, of Qlib's operators only or of ours too."""

    def generate(random, depth, is_qlib_only):
        if not depth:
            return random.choice(["$close", "$open", "$volume", "$change"])
        template = random.choice(_QLIB_TEMPLATES if is_qlib_only or random.random() < 0.5 else _OWN_TEMPLATES)
        windows = [4, 5, 7, 12, 30] + [0] * (not is_qlib_only)
        parts = template.replace(", N", f", {random.choice(windows)}").split("X")
        depths = [depth - 1, *(random.randrange(depth) for _ in parts[2:])]
        return parts[0] + "".join(generate(random, d, is_qlib_only) + p for d, p in zip(depths, parts[1:], strict=True))

    return generate
