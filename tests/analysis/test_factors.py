"""Single-factor analysis against pandas, on the simulated market."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from qlib_film.analysis.factors import analyse_factors
from qlib_film.cli import main
from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader
from tests.helpers import convert_tables, make_bars

DATES = {"start": "2019-06-03", "end": "2019-12-31"}
FACTORS = {"turnover": "-$turn", "gaps": "If($turn > 1, $high / $low, NaN)", "margin": "$np_margin"}


@pytest.fixture(scope="module")
def analysis(market_directory):
    return analyse_factors(FACTORS, market_directory, controls=["size=$close * $volume / $turn", "$change"], **DATES)


@pytest.fixture(scope="module")
def samples(market_directory):
    """A row per member and traded day, built without the package's analysis code."""
    reader = QlibDataReader(market_directory)
    start, stop = np.searchsorted(reader.days, np.array(["2019-06-03", "2020-01-01"], "datetime64[D]"))
    frames = {}
    for code, spans in reader.read_pool("csi_all").items():
        fields = ["close", "high", "low", "volume", "turn", "change", "np_margin", "industry"]
        frame = pd.DataFrame({name: reader.read(code, name, start, stop) for name in fields}, range(start, stop))
        frame = frame.astype(float)
        close = frame["close"].ffill()
        frame = frame.assign(**{f"return{days}": close.shift(-1 - days) / close.shift(-1) - 1 for days in (5, 20)})
        is_member = np.array([any(first <= day <= last for first, last in spans) for day in frame.index])
        frames[code] = frame[frame["close"].notna() & is_member]
    frame = pd.concat(frames, names=["code", "day"]).reset_index()
    frame["size"] = frame["close"] * frame["volume"] / frame["turn"]
    gaps = (frame["high"] / frame["low"]).where(frame["turn"] > 1).astype(np.float32)
    return frame.assign(turnover=-frame["turn"], gaps=gaps, margin=frame["np_margin"])


def correlate(frame, first, second, keys="day", method="spearman"):
    return frame.groupby(keys)[[first, second]].corr(method).xs(first, level=-1)[second]


@pytest.mark.parametrize("name", FACTORS)
def test_ic_decay_and_coverage_equal_pandas(analysis, samples, name):
    row, daily = analysis.summary.loc[name], analysis.statistics[name].daily
    np.testing.assert_allclose(daily["Rank IC"], correlate(samples, name, "return5"), atol=2e-3)
    np.testing.assert_allclose(daily["IC"], correlate(samples, name, "return5", method="pearson"), atol=1e-5)
    assert row["Rank IC 20d"] == pytest.approx(correlate(samples, name, "return20").mean(), abs=1e-4)
    assert row["Coverage"] == pytest.approx(samples[name].notna().groupby(samples["day"]).mean().mean())
    assert row["Days"] == samples["day"].nunique() - 6


def test_groups_equal_pandas(analysis, samples, market_directory):
    by_group = analysis.statistics["turnover"].rank_ic_by_group
    industry = QlibDataReader(market_directory).manifest["industries"][1]
    expected = correlate(samples[samples["industry"] == 1], "turnover", "return5").mean()
    assert by_group["industry"][industry] == pytest.approx(expected, abs=1e-3)
    is_large = samples["size"] > samples.groupby("day")["size"].transform("quantile", 2 / 3 + 1e-9)
    expected = correlate(samples[is_large], "turnover", "return5").mean()
    assert by_group["size"]["large"] == pytest.approx(expected, abs=1e-3)


def test_residual_ic_equals_a_regression_with_dummies(analysis, samples):
    def compute_residual_ic(day):
        ranks = (day[["gaps", "size", "change"]].rank() - 1) / (day[["gaps", "size", "change"]].count() - 1) - 0.5
        day = day.assign(**ranks).dropna(subset="gaps")
        design = np.column_stack([day[["size", "change"]].fillna(0), pd.get_dummies(day["industry"], dummy_na=True)])
        residuals = day["gaps"] - design @ np.linalg.lstsq(design.astype(float), day["gaps"])[0]
        return residuals.round(9).corr(day["return5"], method="spearman")

    expected = samples.groupby("day").apply(compute_residual_ic, include_groups=False).mean()
    assert analysis.summary.loc["gaps", "Residual Rank IC"] == pytest.approx(expected, abs=2e-3)
    correlations = analysis.statistics["turnover"].control_correlations
    assert correlations["$change"] == pytest.approx(correlate(samples, "turnover", "change").mean(), abs=1e-3)


def test_intervals_widen_with_the_number_of_factors(analysis, market_directory):
    single = analyse_factors("-$turn", market_directory, controls=["-$turn", "$turn"], **DATES).summary.iloc[0]
    among_three = analysis.summary.loc["turnover"]
    assert among_three["Rank IC"] == single["Rank IC"] and among_three["Rank IC Low"] < single["Rank IC Low"]
    assert among_three["Rank IC p"] == pytest.approx(min(3 * single["Rank IC p"], 1))
    assert single["Nearest Control"] == "$turn" and np.isnan(single["Residual Rank IC"])


def test_quintiles_enter_at_the_next_close_and_skip_what_cannot_be_bought():
    """Stock n has factor n and returns n% on day 3. Stock 9 is limit-up on day 2, and stock 7 suspended."""
    tables = {}
    for number in range(10):
        entry = 110 if number == 9 else 100
        closes = [100, 100, entry, entry * (1 + number / 100), entry]
        status = [1, 1, int(number != 7), 1, 1]
        turn = [1.0 + number, 1.0 + number, 1.0 + (number + 1) % 10, 1, 1]
        tables[f"s{number}"] = make_bars(f"sh.60000{number}", closes, tradestatus=status, turn=turn)
    reader = convert_tables(**tables)
    analysis = analyse_factors(
        ["$turn", "-$turn", "$turn > 5"], reader, pool="all", end="2020-01-10", horizon=1, controls=[]
    )
    result, negated, binary = analysis.statistics.values()
    expected = np.array([0.5, 2.5, 4.5, 6, 8]) - np.mean([0, 1, 2, 3, 4, 5, 6, 8])
    np.testing.assert_allclose(100 * result.quintile_returns.iloc[1], expected, atol=1e-3)
    assert result.quintile_returns.iloc[3:].isna().all(axis=None)
    assert (result.direction, negated.direction) == (1, -1)
    for statistics in (result, negated):
        assert 100 * statistics.long_excess.iloc[1] == pytest.approx(expected[4], abs=1e-3)
        assert 100 * statistics.long_short.iloc[1] == pytest.approx(7.5, abs=1e-3)
    assert analysis.summary.loc["$turn", "Long Excess"] == pytest.approx(238 * result.long_excess.mean())
    np.testing.assert_allclose(result.daily["Turnover"].iloc[:3], [np.nan, 0, 0.5])
    # The tied values of the binary factor fill quintiles 2 and 4 only.
    assert 100 * binary.long_short.iloc[1] == pytest.approx(np.mean([5, 6, 8]) - 2, abs=1e-3)
    np.testing.assert_allclose(binary.daily["Turnover"].iloc[1:3], [0, 0.25])


def test_the_command_writes_both_files_and_stops_before_the_test_period(market_directory, capsys):
    hostile = "-$turn*($close<$open)"
    with pytest.raises(SystemExit) as exit_info:
        main(
            ["factor", hostile, "same=$close/$close", "film", "--data", str(market_directory), "--start", "2019-10-01"]
        )
    assert exit_info.value.code == 0 and "2019-12-31" in capsys.readouterr().out
    table = pd.read_csv("factors/factors.csv", index_col="factor")
    assert len(table) == 22 and table.index[-1] == "same" and f"'{hostile}" in table.index
    assert "Rank IC 2019" in table and "Rank IC 2020" not in table
    page = Path("factors/report.html").read_text(encoding="utf-8")
    assert "$close&lt;$open" in page and "$close<$open" not in page and '"showSendToCloud": false' in page


@pytest.mark.parametrize(
    ("expressions", "options", "message"),
    [
        (["Ref($close, -5)"], {}, "Ref"),
        (["turn21"], {}, "Did you mean the built-in"),
        (["$industry"], {}, "is a category"),
        (["a=$close", "a=$open"], {}, "given to both"),
        (["$close"], {"start": "2020-03-02"}, "precedes the workflows' test period"),
        (["$close"], {"pool": "csi30"}, "Unknown pool"),
        (["$close"], {"horizon": 0}, "horizon is 0"),
        (["$close"] * 2001, {}, "at most 2,000"),
        ([], {}, "No factor"),
    ],
)
def test_invalid_input_is_refused(market_directory, expressions, options, message):
    with pytest.raises(InputError, match=message):
        analyse_factors(expressions, market_directory, **options)
