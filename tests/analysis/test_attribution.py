import numpy as np
import pandas as pd
import pytest

from qlib_film.analysis.attribution import compute_attribution
from qlib_film.errors import InputError
from qlib_film.risk import load_index_weights, load_risk_model
from tests.risk.helpers import make_planted_market

START, STOP, COST = 200, 400, 1e-4


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    market = make_planted_market(stock_count=200, day_count=STOP)
    reader = market.write(tmp_path_factory.mktemp("attribution"))
    return market, reader, load_index_weights(reader, "csi300"), load_risk_model(reader)


def attribute(planted, make_weights, trading_gain=0.0, benchmark_error=0.0):
    """Attribute the portfolio `make_weights(index weights)`, bought at the close of the second day."""
    market, reader, index_weights, model = planted
    dates = pd.DatetimeIndex(market.days[START:STOP])
    members = pd.DataFrame(index_weights.get_weight_matrix(START, STOP).T, dates, index_weights.codes)
    members = members.reindex(columns=market.codes, fill_value=0.0)
    weights = make_weights(members.copy())
    weights.iloc[0] = members.iloc[0] = 0
    returns = pd.DataFrame(market.fields["change"][:, START:STOP].T, dates, market.codes)
    report = pd.DataFrame({"return": (weights.shift() * returns).sum(axis=1) + trading_gain, "cost": COST})
    report["bench"] = (members.shift() * returns).sum(axis=1) + benchmark_error
    result = compute_attribution(reader, weights.loc[:, weights.any()], report, index_weights, model)
    excess = report["return"] - report["cost"] - report["bench"]
    np.testing.assert_allclose(result["contributions"].sum(axis=1), excess, atol=1e-12)
    return result, excess


def test_the_index_itself_has_only_costs_trading_and_replication_error(planted):
    result, _ = attribute(planted, lambda members: members, trading_gain=3e-4, benchmark_error=2e-4)
    expected = {"market": 0, "industries": 0, "styles": 0, "selection": 0}
    expected |= {"trading": 3e-4, "costs": -COST, "benchmark": -2e-4}
    contributions = result["contributions"]
    assert list(contributions) == list(expected)
    np.testing.assert_allclose(contributions[2:], [list(expected.values())] * (STOP - START - 2), atol=1e-7)
    np.testing.assert_allclose(contributions[:2], [[0, 0, 0, 0, 1e-4, -COST, 0]] * 2, atol=1e-12)
    assert result["tracking_error"]["predicted"][2:].eq(0).all()


def test_cash_is_attributed_to_the_market(planted):
    result, excess = attribute(planted, lambda members: 0.8 * members)
    np.testing.assert_allclose(result["exposures"]["market", "market"], [0] + [-0.2] * (STOP - START - 1))
    assert result["contributions"]["market"].corr(excess) > 0.9


def test_an_industry_tilt_is_attributed_to_industries(planted):
    tilt = np.tile([0, 0, 0.2, -0.2], 50) / 50
    result, excess = attribute(planted, lambda members: members + tilt)
    np.testing.assert_allclose(result["exposures"]["industries"][1:].mean(), [0.2, -0.2], atol=1e-12)
    assert result["contributions"]["industries"].corr(excess) > 0.9
    np.testing.assert_allclose(
        result["factor_contributions"]["industries"].sum(axis=1), result["contributions"]["industries"], atol=1e-15
    )
    np.testing.assert_allclose(result["contributions"]["trading"], 0, atol=1e-7)
    predicted, realized = result["tracking_error"][70:].mean()
    assert realized == pytest.approx(excess.std() * 238**0.5, rel=0.1)
    assert predicted == pytest.approx(realized, rel=0.25)


def test_selection_is_the_active_weights_times_the_specific_returns(planted):
    market, *_, model = planted
    tilts = np.random.default_rng(0).uniform(-0.01, 0.01, (STOP - START, 200)) * (np.arange(200) > 1)
    result, _ = attribute(planted, lambda members: members + tilts)
    for row in (2, 100):
        expected = tilts[row - 1] @ model.get_specific_returns(START + row, market.codes).fillna(0)
        assert result["contributions"]["selection"].iloc[row] == pytest.approx(expected, abs=1e-7)
        variance = model.get_snapshot(START + row - 1, market.codes).compute_variance(tilts[row - 1])
        assert result["tracking_error"]["predicted"].iloc[row] == pytest.approx((238 * variance) ** 0.5)


def test_mismatched_dates_are_refused(planted):
    market, reader, index_weights, _ = planted
    report = pd.DataFrame(0.0, pd.DatetimeIndex(market.days[10:20]), ["return", "cost", "bench"])
    with pytest.raises(InputError, match="consecutive trading days"):
        compute_attribution(reader, report, report[::2], index_weights)
    with pytest.raises(InputError, match="`weights` has no row for 2016-01-18"):
        compute_attribution(reader, report[1:], report, index_weights)
