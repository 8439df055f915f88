import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from qlib_film.data.convert import convert
from qlib_film.data.simulate import simulate
from qlib_film.market.reader import QlibDataReader
from qlib_film.risk import cache, load_risk_model, store
from tests.helpers import change_future
from tests.risk.helpers import assert_snapshots_equal, make_planted_market


@pytest.fixture
def estimated_ranges(tmp_path, monkeypatch):
    """The day ranges estimated so far, with an empty cache and blocks of 40 days."""
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(store, "BLOCK_DAYS", 40)
    ranges, read_daily_inputs = [], store.read_daily_inputs

    def record_range(reader, codes, start, stop):
        ranges.append((start, stop))
        return read_daily_inputs(reader, codes, start, stop)

    monkeypatch.setattr(store, "read_daily_inputs", record_range)
    return ranges


@pytest.fixture
def small():
    return make_planted_market(stock_count=30, day_count=100)


def get_last_snapshot(root):
    reader = QlibDataReader(Path(root))
    return load_risk_model(reader).get_snapshot(len(reader.days) - 1, sorted(reader.read_pool("all")))


def test_new_days_extend_the_cache_with_the_values_of_a_fresh_build(estimated_ranges, monkeypatch):
    market = simulate(stocks=30, first_year=2019, last_year=2019)
    market.write(Path("files"))
    convert("files", "whole")
    days = QlibDataReader(Path("whole")).days
    for stop in (79, 80, 81, len(days)):
        change_future(market, days[stop - 1], "deleted").write(Path(f"files{stop}"))
        convert(f"files{stop}", "growing")
        extended = get_last_snapshot("growing")
    assert estimated_ranges[:5] == [(0, 40), (40, 79), (79, 80), (80, 81), (81, 120)]
    assert_snapshots_equal(extended, get_last_snapshot("whole"))


def test_a_second_model_reads_the_cache_until_the_data_changes(estimated_ranges, small, tmp_path):
    small.write(tmp_path / "data")
    first = get_last_snapshot("data")
    assert_snapshots_equal(get_last_snapshot("data"), first)
    assert len(estimated_ranges) == 3
    small.fields["close"][5, 10:] *= 1.1
    small.write(tmp_path / "data")
    assert not np.array_equal(get_last_snapshot("data").specific_variance, first.specific_variance)
    small.write(tmp_path / "data", stop=90)
    get_last_snapshot("data")
    assert estimated_ranges[-1] == (80, 90)


@pytest.mark.parametrize("kept_bytes", [0, 3, 2000])
def test_a_corrupt_entry_is_estimated_again_from_the_previous_block(estimated_ranges, small, tmp_path, kept_bytes):
    small.write(tmp_path / "data")
    expected = get_last_snapshot("data")
    os.truncate(next(tmp_path.glob("cache/risk/*-2.npz")), kept_bytes)
    assert_snapshots_equal(get_last_snapshot("data"), expected)
    assert estimated_ranges[3:] == [(80, 100)]


def test_an_interrupted_write_leaves_no_entry_and_the_build_resumes(estimated_ranges, small, tmp_path, monkeypatch):
    small.write(tmp_path / "data")
    save = np.savez

    def interrupt_second_write(file, **arrays):
        save(file, **arrays)
        if len(estimated_ranges) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez", interrupt_second_write)
    with pytest.raises(KeyboardInterrupt):
        get_last_snapshot("data")
    assert [path.suffix for path in tmp_path.glob("cache/risk/*") if path.suffix != ".lock"] == [".npz"]
    get_last_snapshot("data")
    assert estimated_ranges == [(0, 40), (40, 80), (40, 80), (80, 100)]


def test_concurrent_readers_build_once(estimated_ranges, small, tmp_path):
    small.write(tmp_path / "data")
    with ThreadPoolExecutor(2) as pool:
        assert_snapshots_equal(*pool.map(get_last_snapshot, ["data", "data"]))
    assert estimated_ranges == [(0, 40), (40, 80), (80, 100)]


def test_an_unwritable_cache_only_prints_a_notice(estimated_ranges, small, tmp_path, capsys):
    (tmp_path / "cache").touch()
    small.write(tmp_path / "data")
    paths = set(tmp_path.rglob("*"))
    assert np.isfinite(get_last_snapshot("data").specific_variance).all()
    assert capsys.readouterr().err.count("Set QLIB_FILM_CACHE") == 1
    assert set(tmp_path.rglob("*")) == paths


def test_the_least_recently_used_entries_are_evicted(estimated_ranges, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 20_000)
    entries = cache.ArrayCache("key")
    for timestamp, name in enumerate(["first", "second"]):
        entries.save(name, {"values": np.zeros(1000)})
        os.utime(entries.directory / f"key-{name}.npz", (timestamp, timestamp))
    entries.load("first")
    entries.save("third", {"values": np.zeros(1000)})
    assert sorted(path.name for path in entries.directory.iterdir()) == ["key-first.npz", "key-third.npz"]
