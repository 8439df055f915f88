"""The engine against stock Qlib, on data with gaps."""

import random
import shutil

import numpy as np
import pandas as pd
import pytest
from qlib.contrib.data.loader import Alpha158DL
from qlib.data import D
from qlib.data.filter import NameDFilter
from qlib.data.ops import ElemOperator, Operators, Rolling

from qlib_film.errors import InputError
from qlib_film.expressions import evaluate_expressions, get_library
from qlib_film.expressions.parser import parse_expression
from tests.helpers import activate_directory

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CODES = ["SH600000", "SH600001", "SH600002", "SH600003"]
WINDOWED = "Mean Sum Std Var Max Min IdxMax IdxMin Med Mad Rank Count Delta Ref Slope Rsquare Resi WMA EMA Skew Kurt"


def find_mismatches(expressions, codes=CODES):
    """Return whether each value differs from Qlib's. An infinity, which Qlib gives for noise over 0, counts as NaN."""
    actual, expected = evaluate_expressions(codes, expressions), D.features(codes, expressions)
    assert actual.index.equals(expected.index)
    actual, expected = (frame.where(np.isfinite(frame)) for frame in (actual, expected))
    is_close = np.isclose(actual, expected, rtol=1e-4, atol=1e-5 * expected.abs().quantile(0.9).fillna(0) + 1e-7)
    return ~(is_close | (actual.isna() & expected.isna()))


def assert_equal_to_qlib(expressions, codes=CODES):
    counts = find_mismatches(expressions, codes).sum()
    assert counts[counts > 0].to_dict() == {}


def test_each_window_operator(gapped):
    templates = [f"{name}($close, {{}})" for name in WINDOWED.split()]
    templates += ["Quantile($volume, {}, 0.3)", "Corr($close, Ref($open, 3), {})", "Cov($close, Ref($volume, 1), {})"]
    expressions = [template.format(window) for template in templates for window in (4, 15, 47)]
    expressions += [f"{name}($close, 0)" for name in WINDOWED.split()]
    expressions += [f"{name}($open, 1)" for name in ("Mean", "Std", "Rank", "Max", "IdxMin", "EMA", "WMA", "Med")]
    assert_equal_to_qlib([*expressions, "EMA($close, 0.3)", "Mean($close, 0.2)", "EMA($close, 2.5)"])


def test_elementwise_operators_and_types(gapped):
    assert_equal_to_qlib(
        [
            *("$close == 10.1", "$close >= 10.1", "$close <= 9.9", "$close != Ref($close, 1)", "2 ** $change"),
            *("($close > 10) + ($open > 10)", "($close > 10) * 2 + ($open > 10)", "($close > 10) * $open"),
            *("Not($close > 10) | ($change < 0)", "If($change, $open, 0)", "Sign($change) - Abs($change) ** 0.5"),
            *("($close + 1e-7) - $close", "Mean($close, 3) + 1e-7 - Mean($close, 3) > 0", "Less($close, 10)"),
            *("Mean(1 / $volume, 5)", "Count(1 / $volume, 5)", "Max(Log($volume), 5)", "Greater($open, $close)"),
            *("Feature('close')", "Quantile(feature=$close, N=2 * 3, qscore=1)", "Rolling($close, 5, 'median')"),
            *("Sub(Div($close, 3), Mul(2, $open))", "Power(Add($close, 1), 1.5)", "$CLOSE"),
        ]
    )


def test_index_series(gapped):
    index_change = "Mask($change, 'SH000300')"
    assert_equal_to_qlib(
        [f"Corr($change, {index_change}, 20)", "ChangeInstrument('SH000300', Std($close, 5))"], CODES[:1]
    )
    # Qlib fails on a stock that was listed later than the index.
    late = evaluate_expressions(["SH600001"], [f"Corr($change, {index_change}, 20)", f"Mean({index_change}, 5)"])
    stock, index = (D.features([code], ["$change"]).droplevel(0)["$change"] for code in ("SH600001", "SH000300"))
    expected = [stock.rolling(20, min_periods=1).corr(index[stock.index]), index.rolling(5).mean()[stock.index]]
    np.testing.assert_allclose(late.T, expected, atol=1e-6)


def test_random_expressions(gapped, generate_expression):
    generator = random.Random(0)
    expressions = list(dict.fromkeys(generate_expression(generator, 1 + n % 3, True) for n in range(240)))
    mismatches = find_mismatches(expressions, CODES[1:3]).mean()
    # The exceptions are Qlib's artefacts: rounding noise that breaks a tie, and an infinity that voids later trends.
    assert mismatches[mismatches > 0].index.to_list() == [
        "Resi(($change / $volume), 30)",
        "IdxMin(Mad(Sign($change), 12), 30)",
    ]


def test_alpha158_is_qlib_s(gapped):
    expressions, names = Alpha158DL.get_feature_config()
    assert list(get_library("alpha158")) == names
    assert [parse_expression(name) for name in names] == [parse_expression(text) for text in expressions]
    assert_equal_to_qlib(expressions, CODES[1:3])


@pytest.mark.parametrize("form", ["codes", "config", "filtered", "spans"])
def test_the_frame_is_that_of_d_features(gapped, form):
    instruments = {
        "codes": CODES[::-1],
        "config": D.instruments("some"),
        "filtered": D.instruments("some", [NameDFilter("SH60000[1-4]")]),
        "spans": D.list_instruments(D.instruments("some")),
    }[form]
    arguments = instruments, ["$close", "Ref($open, 2)"], "2020-02-01", "2020-07-15"
    pd.testing.assert_frame_equal(evaluate_expressions(*arguments), D.features(*arguments), check_index_type=False)


def test_a_pool_s_name_and_an_empty_period(gapped):
    assert evaluate_expressions("some", ["$close"]).equals(evaluate_expressions(D.instruments("some"), ["$close"]))
    assert evaluate_expressions("some", ["CSRank($close)"], "2030-01-01").shape == (0, 1)


class RunningPeak(ElemOperator):
    def _load_internal(self, instrument, start_index, end_index, *args):
        return self.feature.load(instrument, start_index, end_index, *args).cummax()


class LessIndex(ElemOperator):
    def _load_internal(self, instrument, *arguments):
        series = self.feature.load(instrument, *arguments)
        return series - self.feature.load("SH000300", *arguments).reindex(series.index)


class Tomorrow(Rolling):
    def __init__(self, feature, window):
        super().__init__(feature, window, "shift")

    def _load_internal(self, instrument, start_index, end_index, *args):
        return self.feature.load(instrument, start_index, end_index, *args).shift(-abs(self.N))


def test_registered_operators(gapped):
    Operators.register([RunningPeak, LessIndex, Tomorrow])
    expressions = ["Mean(RunningPeak(Ref($close, 1)), 3) / $close", "RunningPeak(RunningPeak($open) - $close)"]
    assert_equal_to_qlib([*expressions, "LessIndex(Mean($close, 3))"])
    expressions.append("CSRank(RunningPeak(CSRank($close)))")
    whole, late = (evaluate_expressions(CODES, expressions, start) for start in (None, "2020-06-01"))
    assert late.equals(whole.loc[late.index])
    with pytest.raises(InputError, match="Tomorrow: it looks 2 days ahead"):
        evaluate_expressions(CODES, ["Tomorrow($close, -2)"])
    with pytest.raises(InputError, match="Operator Tomorrow looks ahead"):
        evaluate_expressions(CODES, ["Tomorrow($close, 2)"])


def test_point_in_time_operators(gapped_directory, tmp_path):
    root = shutil.copytree(gapped_directory, tmp_path / "qlib")
    (directory := root / "financial/sh600000").mkdir(parents=True)
    no_revision = 0xFFFFFFFF
    records = [(20200420, 202001, 0.1, no_revision), (20200720, 202002, 0.3, no_revision)]
    np.array(records, "<u4,<u4,<f8,<u4").tofile(directory / "roe_q.data")
    np.array([2020, 0, 20, no_revision, no_revision], "<u4").tofile(directory / "roe_q.index")
    activate_directory(root)
    frame = evaluate_expressions(CODES[:1], ["P($$roe_q)", "Ref(P(Mean($$roe_q, 2)), 1)"], "2020-07-17", "2020-07-21")
    np.testing.assert_allclose(frame, [[0.1, 0.1], [0.3, 0.1], [0.3, 0.2]], rtol=1e-6)
