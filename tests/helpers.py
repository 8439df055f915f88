import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import qlib

from qlib_film.data.convert import convert
from qlib_film.handlers import Alpha360Handler, FilmHandler, PanelDataset
from qlib_film.market.reader import QlibDataReader

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
SEGMENTS = {
    "train": ("2014-01-01", "2017-12-31"),
    "valid": ("2018-01-01", "2018-12-31"),
    "test": ("2019-01-01", "2020-12-31"),
}
SHORT_SEGMENTS = {
    "train": ("2016-01-01", "2016-03-31"),
    "valid": ("2016-04-01", "2016-04-30"),
    "test": ("2016-05-01", "2016-06-30"),
}


def activate_directory(path):
    manager = {
        "class": "ExpManager",
        "module_path": "qlib_film.recorder",
        "kwargs": {"uri": f"sqlite:///{Path.cwd()}/mlflow.db", "default_exp_name": "test"},
    }
    qlib.init(provider_uri=str(path), kernels=1, exp_manager=manager, logging_level=logging.ERROR)
    return QlibDataReader(Path(path))


def make_film_dataset(segments=SEGMENTS, **options):
    return PanelDataset(FilmHandler(**options), segments)


def make_alpha360_dataset(segments=SHORT_SEGMENTS, **options):
    dates = {"start_time": segments["train"][0], "end_time": segments["test"][1]}
    return PanelDataset(Alpha360Handler(**dates | options), segments)


def make_qlib_handler(cls, end="2016-06-30", stocks=2, **options):
    """Few stocks and no ProcessInf, since Qlib's own handlers are slow."""
    dates = {"start_time": "2016-01-01", "end_time": end, "fit_start_time": "2016-01-01", "fit_end_time": "2016-03-31"}
    processors = [{"class": name, "kwargs": {"fields_group": "feature"}} for name in ("RobustZScoreNorm", "Fillna")]
    return cls(
        instruments=[f"SH6000{n:02}" for n in range(stocks)], **dates | {"infer_processors": processors} | options
    )


def make_bars(code, closes, start="2020-01-06", **columns):
    """Flat bars on consecutive weekdays, in BaoStock's layout."""
    closes = np.array(closes, float)
    table = {"date": np.busday_offset(start, np.arange(len(closes))), "code": code}
    table |= dict.fromkeys(["open", "high", "low", "close"], closes)
    table |= {
        "preclose": np.append(closes[0], closes[:-1]),
        "volume": 1e7,
        "adjustflag": 3,
        "tradestatus": 1,
        "isST": 0,
    }
    return pl.DataFrame(table | columns, strict=False)


def convert_tables(name="qlib", **tables):
    """Save each table as a file, convert them all, and make the result Qlib's current data."""
    source = Path(f"{name}_files")
    source.mkdir(exist_ok=True)
    for file, rows in tables.items():
        rows.write_csv(source / f"{file}.csv")
    convert(source, name)
    return activate_directory(Path(name).resolve())


def change_future(market, day, how):
    """Return the market with everything after `day` deleted, or shuffled among the stocks."""
    day = np.datetime64(day).item()
    is_later_bar, is_later_report = pl.col("date") > day, pl.col("pubDate") > day
    if how == "deleted":
        bars, profit = market.bars.filter(~is_later_bar), market.profit.filter(~is_later_report)
    else:
        # Stocks listed throughout exchange whole rows, since the converter refuses a bar that contradicts itself.
        counts = market.bars.filter(~pl.col("code").str.starts_with("sh.000")).group_by("code").len()
        codes = sorted(counts.filter(pl.col("len") == pl.col("len").max())["code"])
        next_code = pl.col("code").replace(codes, codes[1:] + codes[:1])
        bars = market.bars.with_columns(code=pl.when(is_later_bar).then(next_code).otherwise("code"))
        profit = market.profit.with_columns(
            pl.when(is_later_report).then(pl.col(name).reverse()).otherwise(name).alias(name)
            for name in ("roeAvg", "npMargin", "netProfit")
        )
    members = {name: rows.filter(pl.col("updateDate") <= day) for name, rows in market.members.items()}
    return replace(market, bars=bars, profit=profit, members=members)


def read_file_contents(root):
    return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def run_command(*arguments, **environment):
    """Run one of the environment's programs, as a user would."""
    program = Path(sys.executable).with_name(arguments[0])
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run([program, *map(str, arguments[1:])], env=environment, capture_output=True, text=True)


def run_successfully(*arguments, **environment):
    done = run_command(*arguments, **environment)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout + done.stderr
