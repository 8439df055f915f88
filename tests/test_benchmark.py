"""Our side and the peer's side of a benchmark row compute the same result. No time is asserted."""

import numpy as np
import pytest
from speed import commands, trading, training
from speed.inputs import Inputs, Stopwatch

from qlib_film.data.convert import convert
from qlib_film.data.simulate import simulate


@pytest.fixture
def inputs(market_directory):
    return Inputs(market_directory.with_name("files"), market_directory, market_directory, every=1, days=1)


@pytest.mark.parametrize("name", ["film_tcn", "rsap_dfm"])
def test_both_trainers_start_from_the_same_network(inputs, name):
    ours, peer = (side(inputs, Stopwatch(), name, "cpu") for side in (training.epoch_ours, training.epoch_peer))
    np.testing.assert_allclose(ours, peer, atol=0.02)


def test_the_tenfold_market_has_ten_times_the_bars_and_converts(tmp_path):
    simulate(stocks=20, first_year=2019, last_year=2020).write(tmp_path / "files")
    inputs = Inputs(tmp_path / "files", tmp_path / "qlib", tmp_path / "qlib", every=1, days=1)
    ours, peer = (side(inputs, Stopwatch()) for side in (commands.tenfold_ours, commands.tenfold_peer))
    np.testing.assert_allclose(ours, peer, rtol=1e-5)
    once, tenfold = (convert(tmp_path / name, tmp_path / f"{name}_qlib") for name in ("files", "files_tenfold"))
    assert tenfold.traded_row_count == pytest.approx(10 * once.traded_row_count, rel=0.05)


def test_our_exchange_gives_the_qlib_account_on_the_same_fills(inputs, monkeypatch):
    monkeypatch.setattr(trading, "END", "2020-03-31")
    ours, peer = (side(inputs, Stopwatch()) for side in (trading.backtest_ours, trading.backtest_peer))
    np.testing.assert_allclose(ours, peer, atol=1e-4)
    assert ours.std() > 0.001
