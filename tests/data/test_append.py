"""Appends, replacements and users' own data: nothing is lost, and a reader sees one version."""

import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import date
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from qlib.data import D

from qlib_film.data.convert import convert
from qlib_film.data.simulate import simulate
from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader
from tests.helpers import activate_directory, convert_tables, make_bars, read_file_contents

NAN = np.nan
BARS = pl.concat([make_bars("sh.600000", np.arange(100, 110) / 10), make_bars("sz.000001", np.arange(200, 210) / 10)])
DATES = BARS["date"].unique().sort()


def select_days(start, stop):
    return BARS.filter(pl.col("date").is_between(DATES[start], DATES[stop - 1]))


def convert_rows(rows, **options):
    rows.write_csv("new.csv")
    return convert("new.csv", "qlib", **options)


def read_field(field, code="SH600000"):
    reader = QlibDataReader(Path("qlib"))
    return reader.read(code, field, 0, len(reader.days))


def write_period(market, start, stop, directory):
    """What became known after `start`, up to `stop`."""

    def select(rows, column):
        return rows.filter(pl.col(column).is_between(start, stop, "right"))

    replace(
        market,
        bars=select(market.bars, "date"),
        profit=select(market.profit, "pubDate"),
        industry=select(market.industry, "updateDate"),
        members={name: select(rows, "updateDate") for name, rows in market.members.items()},
        securities=market.securities.with_columns(pl.when(pl.col("outDate") <= stop).then("outDate")),
    ).write(Path(directory))


@pytest.mark.parametrize(("seed", "dropped_columns"), [(0, []), (1, ["isST", "preclose", "adjustflag"])])
def test_appends_equal_a_fresh_conversion(seed, dropped_columns):
    market = simulate(stocks=20, first_year=2019, last_year=2020, seed=seed)
    market = replace(market, bars=market.bars.drop(dropped_columns))
    dates = market.bars["date"].unique().sort()
    cuts = [date.min, *dates.sample(4, seed=seed).append(dates[-2:]).unique().sort()]
    fingerprints = {}
    for start, stop in pairwise(cuts):
        write_period(market, start, stop, str(stop))
        last_day = len(convert(str(stop), "qlib", append=start != date.min).days) - 1
        fingerprints[last_day] = QlibDataReader(Path("qlib")).compute_history_fingerprint(last_day)
    market.write(Path("all"))
    convert("all", "fresh")
    assert read_file_contents("qlib") == read_file_contents("fresh")
    fresh = QlibDataReader(Path("fresh"))
    assert {day: fresh.compute_history_fingerprint(day) for day in fingerprints} == fingerprints
    assert len(set(fingerprints.values())) == len(fingerprints)


REPORT = pl.DataFrame({"code": "sh.600000", "pubDate": "2020-01-07", "statDate": "2019-09-30", "roeAvg": 0.1})
WEIGHTS = pl.DataFrame({"index_code": "000300.SH", "con_code": "600000.SH", "trade_date": "20200107", "weight": 100})
LATE_DAY = (pl.col("code") == "sz.000001") & (pl.col("date") == DATES[4])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            [select_days(0, 5), REPORT],
            [select_days(5, 10), REPORT.with_columns(statDate=pl.lit("2019-12-31"), roeAvg=2)],
        ),
        ([select_days(0, 5)], [REPORT, WEIGHTS]),
        ([select_days(0, 5)], [select_days(5, 10).with_columns(turn=1.5)]),
        ([select_days(0, 5).filter(~LATE_DAY)], [select_days(4, 10)]),
        ([select_days(0, 5)], [make_bars("sh.600004", [5] * 5)]),
    ],
    ids=["late report", "new tables", "new column", "late exchange", "new stock"],
)
def test_an_append_may_change_earlier_days(old, new):
    for directory, tables in {"files/old": old, "files/new": new}.items():
        Path(directory).mkdir(parents=True)
        for index, rows in enumerate(tables):
            rows.write_csv(f"{directory}/{index}.csv")
    convert("files/old", "qlib")
    reader = QlibDataReader(Path("qlib"))
    convert("files/new", "qlib", append=True)
    convert("files", "fresh")
    assert read_file_contents("qlib") == read_file_contents("fresh")
    with pytest.raises(InputError, match="changed while"):
        reader.read("SH600000", "close", 0, 5)


def test_repeating_an_append_changes_nothing():
    convert_rows(select_days(0, 5))
    convert_rows(select_days(3, 10), append=True)
    before, reader = read_file_contents("qlib"), QlibDataReader(Path("qlib"))
    assert convert_rows(select_days(3, 10), append=True).added_day_count == 0
    assert read_file_contents("qlib") == before
    reader.require_unchanged()


def test_forward_adjusted_prices_are_joined_through_a_repeated_day():
    rows = make_bars("sh.600000", [10, 11, 12, 13], adjustflag=2).drop("preclose")
    convert_rows(rows[:3])
    halved = rows.with_columns(pl.col("open", "high", "low", "close") / 2)
    with pytest.raises(InputError, match="Include the stock's last stored day"):
        convert_rows(halved[3:], append=True)
    convert_rows(halved[2:], append=True)
    assert read_field("close") == pytest.approx([10, 11, 12, 13])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (select_days(6, 10), {}, "source lacks .5 days between"),
        (BARS.filter(code="sh.600000"), {}, "source lacks .bars of SZ000001"),
        (BARS.drop("volume"), {}, "source lacks .values of the field volume"),
        (select_days(7, 10), {"append": True}, "Trading days are missing before 2020-01-15"),
        (select_days(0, 10), {"append": True}, "bars on 2020-01-06, an earlier day"),
        (select_days(5, 10).with_columns(pl.col("close") + 0.05), {"append": True}, "has close 10.55, but .* 10.5"),
        (pl.DataFrame({"a": [1], "b": [2]}), {"append": True}, "nothing to append"),
    ],
)
def test_a_loss_or_conflict_is_refused_and_changes_nothing(rows, options, message):
    convert_rows(select_days(1, 6))
    before = read_file_contents("qlib")
    with pytest.raises(InputError, match=message):
        convert_rows(rows, **options)
    assert read_file_contents("qlib") == before


def test_overwrite_replaces_the_directory():
    convert_rows(BARS)
    assert len(convert_rows(select_days(6, 10), overwrite=True).days) == 4


def test_a_reader_keeps_its_version_through_an_append_and_fails_after_a_conversion():
    convert_rows(select_days(1, 5))
    reader = QlibDataReader(Path("qlib"))
    fingerprint = reader.compute_fingerprint()
    convert_rows(select_days(5, 10), append=True)
    assert reader.read("SH600000", "close", 3, 6) == pytest.approx([10.4, NAN, NAN], nan_ok=True)
    assert reader.read_pool("all")["SH600000"] == [(0, 3)]
    assert QlibDataReader(Path("qlib")).compute_fingerprint() != fingerprint
    with pytest.raises(InputError, match="changed while"):
        reader.require_unchanged()
    convert_rows(BARS)
    for read in (lambda: reader.read("SH600000", "close", 0, 4), lambda: reader.read_pool("all")):
        with pytest.raises(InputError, match="changed while"):
            read()


def test_the_history_fingerprint_covers_values_pools_and_added_series():
    def compute_fingerprints():
        return [QlibDataReader(Path("qlib")).compute_history_fingerprint(day) for day in (3, 4)]

    convert_rows(BARS)
    first = compute_fingerprints()
    convert_rows(BARS.with_columns(volume=pl.when(LATE_DAY).then(5.0).otherwise("volume")))
    second = compute_fingerprints()
    Path("qlib/instruments/mine.txt").write_text(f"SH600000\t{DATES[4]}\t{DATES[5]}\n")
    third = compute_fingerprints()
    assert first[0] == second[0] == third[0] and len({first[1], second[1], third[1]}) == 3
    np.zeros(3, "<f4").tofile("qlib/features/sh600000/mine.day.bin")
    assert compute_fingerprints()[0] != first[0]


KILL_SCRIPT = """
import os, shutil, sys
from qlib_film.data.convert import convert

def kill_at_each_write(event, arguments):
    # Copying the directory before a write gives what a kill at that moment would leave.
    is_write = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and arguments[2] & os.O_WRONLY)
    if is_write and not state["is_copying"]:
        state["count"] += 1
        if event != "open" or state["count"] % 10 == 0:
            state["is_copying"] = True
            shutil.copytree("qlib", f"killed/{state['count']}/qlib")
            state["is_copying"] = False

state = {"count": 0, "is_copying": False}
sys.addaudithook(kill_at_each_write)
convert("new.csv", "qlib", append=True)
state["is_copying"] = True
"""


def test_a_kill_during_an_append_leaves_the_old_version_or_the_new():
    def describe(root):
        reader = QlibDataReader(root)
        closes = reader.read_many(["SH600000", "SH600004", "CSI_ALL_EW"], "close", 0, 10)
        return len(reader.days), reader.manifest, reader.read_pool("all"), closes.tobytes()

    convert_rows(select_days(0, 5))
    old = describe(Path("qlib"))
    pl.concat([select_days(5, 10), make_bars("sh.600004", [5] * 3, "2020-01-15")]).write_csv("new.csv")
    subprocess.run([sys.executable, "-c", KILL_SCRIPT], check=True)
    new, expected = describe(Path("qlib")), read_file_contents("qlib")
    roots = sorted(Path("killed").glob("*/qlib"))
    versions = [describe(root) for root in roots]
    assert old in versions and new in versions and all(version in (old, new) for version in versions)
    for root in roots:
        convert("new.csv", root, append=True)
        assert read_file_contents(root) == expected


def test_additions_move_with_the_calendar():
    convert_rows(select_days(2, 10))
    np.array([1, 7, 8], "<f4").tofile("qlib/features/sh600000/mine.day.bin")
    Path("qlib/instruments/mine.txt").write_text(f"SH600000\t{DATES[2]}\t{DATES[3]}\n")
    convert_rows(BARS)
    assert read_field("mine")[2:6] == pytest.approx([NAN, 7, 8, NAN], nan_ok=True)
    assert QlibDataReader(Path("qlib")).read_pool("mine") == {"SH600000": [(2, 3)]}


def test_a_linked_directory_is_kept_or_refused():
    convert_rows(select_days(1, 5))
    shutil.copytree("qlib/features/sh600000", "elsewhere")
    Path("qlib/features/sh000852").symlink_to(Path("elsewhere").resolve())
    convert_rows(select_days(1, 10))
    assert Path("qlib/features/sh000852").is_symlink() and read_field("close", "SH000852")[0] == pytest.approx(10.1)
    with pytest.raises(InputError, match=r"link .*sh000852.* shift"):
        convert_rows(BARS)


@pytest.mark.parametrize("append", [False, True])
def test_an_edited_pool_is_not_discarded(append):
    convert_rows(select_days(0, 5))
    with Path("qlib/instruments/all.txt").open("a") as file:
        file.write(f"SH000852\t{DATES[0]}\t{DATES[4]}\n")
    with pytest.raises(InputError, match=r"all\.txt was edited"):
        convert_rows(BARS, append=append)


class TestUserFields:
    TABLE = pl.DataFrame({"日期": DATES[3:6], "代码": "600000.SH", "My Score": [1.0, 2.0, 3.0]})

    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({}, [NAN, 1, 2, 3, NAN, NAN]),
            ({"lag": 0}, [1, 2, 3, NAN, NAN, NAN]),
            ({"lag": 2, "max_age": 2}, [NAN, NAN, 1, 2, 3, 3]),
        ],
    )
    def test_a_value_shows_after_its_lag(self, options, expected):
        convert_rows(BARS)
        convert_rows(self.TABLE, append=True, **options)
        activate_directory("qlib")
        assert D.features(["SH600000"], ["$my_score"]).iloc[3:9, 0].tolist() == pytest.approx(expected, nan_ok=True)

    def test_a_field_survives_an_append_and_a_new_calendar(self):
        convert_tables(bars=select_days(2, 5), scores=self.TABLE)
        convert_rows(select_days(5, 10), append=True)
        assert read_field("my_score")[1:6] == pytest.approx([NAN, 1, 2, 3, NAN], nan_ok=True)
        convert_rows(BARS)
        assert read_field("my_score")[3:8] == pytest.approx([NAN, 1, 2, 3, NAN], nan_ok=True)

    def test_a_weekly_value_holds_for_a_week(self):
        weekly = pl.DataFrame({"date": ["2019-12-27", "2020-01-03"], "code": "600000", "x": [1, 2]})
        convert_tables(bars=BARS, weekly=weekly)
        assert read_field("x")[:6] == pytest.approx([2, 2, 2, 2, 2, NAN], nan_ok=True)

    @pytest.mark.parametrize(
        ("table", "message"),
        [
            (TABLE.rename({"My Score": "factor"}), "factor in new.csv .the name is that of a built-in field"),
            (TABLE.drop("My Score"), "but no values: new.csv"),
            (TABLE.with_columns(日期=DATES[3]), "two values for SH600000 on 2020-01-09"),
            (TABLE.with_columns(pl.lit("high").alias("My Score")), "data row 1 has 'high' in column my_score"),
        ],
    )
    def test_an_unusable_column_is_named(self, table, message):
        convert_rows(BARS)
        with pytest.raises(InputError, match=message):
            convert_rows(table, append=True)
