import random
import subprocess
import sys

import pytest

from qlib_film.errors import InputError
from qlib_film.expressions import evaluate_panel, get_required_fields, is_category, is_market_wide
from qlib_film.expressions.operators import OPERATORS
from qlib_film.expressions.parser import parse_expression


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("Delta($close,-20)/$close", "position 1: Delta: a lag of -20 looks 20 days ahead"),
        ("1 + Mean($close, -5)", "position 5: Mean: a window of -5 looks 5 days ahead"),
        ("Ref(Ref($close, 5), 1 - 3)", "position 1: Ref: a lag of -2"),
        ("Ref($close, 1.5)", "its lag is 1.5; expected a whole number"),
        ("Std($close, 0.5)", "its window is 0.5"),
        ("Mean($close, 10001)", "up to 10,000"),
        ("Mean($close, $open)", "expected a number for its window"),
        ("Skew($close, 2)", "expected at least 3"),
        ("Quantile($close, 5, 80)", "expected 0 to 1"),
        ("$$pe_ttm", r"point-in-time field; write P\(\$\$pe_ttm\), or \$pe_ttm"),
        ("  $close * mean($open, 5)", r"position 12: mean: no such daily operator \(the nearest is Mean\)"),
        ("$市值 + ret2O", "position 7: unknown name 'ret2O'"),
        ("Mean($close)", r"missing a required argument: 'window'; expected \(x, window\)"),
        ("Mean($close, 5", "position 5: .* never closed"),
        ("Mean($close\uff0c5)", "position 12: unexpected character"),
        ("$low < $close < $high", "join conditions with &"),
        ("$close > 1 and $open > 1", "join conditions with &"),
        ("$close ^ 2", "position 8: unexpected character"),
        ("__import__('os').getcwd()", "expected a field, a number"),
        ("Mask($close, '../x')", "expected a code"),
        ("TResample($close, '1W', 'last')", "no such daily operator"),
        ("$close * 9 ** 9 ** 9", "no finite value"),
        ("", "position 1"),
        pytest.param("Abs(" * 150 + "$close" + ")" * 150, "nested more than 100 deep", id="deep"),
        pytest.param("(" * 5000 + "$close" + ")" * 5000, "too many nested", id="parentheses"),
        pytest.param("-" * 15000 + "$close", "nested more than 100 deep", id="signs"),
        pytest.param("$close + " * 10**5 + "1", "the limit is 20,000", id="long"),
        pytest.param("+".join(f"CSRank($close + {n})" for n in range(65)), "more than 64", id="cross_sections"),
    ],
)
def test_an_invalid_expression_is_refused_with_its_position(expression, message):
    with pytest.raises(InputError, match=message):
        parse_expression(expression)


def test_no_operator_accepts_a_negative_number_of_days():
    for name in OPERATORS:
        for arguments in ("$close, -3", "$close, $open, -3", "$close, -3, 1", "$close, $open, -3, 1"):
            try:
                stack = [parse_expression(f"{name}({arguments})")]
            except InputError:
                continue
            while stack:
                node = stack.pop()
                assert node.lag >= 0, name
                stack += node.inputs


def test_the_limits_themselves_evaluate(gapped):
    expressions = ["Abs(" * 99 + "$close" + ")" * 99, "+".join(["$close"] * 512), "CSRank(" * 64 + "$close" + ")" * 64]
    nested, summed, ranked = evaluate_panel(gapped, expressions, ["SH600000"], 5, 6).ravel()
    assert nested > 0 and summed == pytest.approx(512 * nested, rel=1e-4) and ranked == 1


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_fuzzed_text_is_evaluated_or_refused(gapped, generate_expression):
    generator, accepted = random.Random(2), []
    tokens = [
        *"()$,.-+*/<>=&|~'\" \n\0é0159e_",
        "$$",
        "N=",
        "**",
        "1e999",
        "1j",
        "None",
        "NaN",
        "P(",
        "Feature(",
        "'x'",
    ]
    tokens += [*(f"{name}(" for name in ("Traded", "Rolling", "Mask", "If", "CSResidual")), "lambda", "not ", "ret5"]
    for _ in range(2500):
        text = generate_expression(generator, generator.randrange(3), False)
        for _ in range(generator.randint(1, 2)):
            index = generator.randrange(len(text) + 1)
            text = text[:index] + generator.choice(tokens) + text[index + generator.choice([0, 0, 1, 2, 6]) :]
        try:
            parse_expression(text)
        except InputError:
            continue
        accepted += [text] * ("Mask" not in text)
    assert len(accepted) > 100
    assert evaluate_panel(gapped, accepted, ["SH600001", "SH600003"], 100, 102).shape == (len(accepted), 2, 2)


def test_names_and_equal_subexpressions_are_one_node():
    assert parse_expression("turn20") is parse_expression("Traded( FullMean($turn,20) )")
    assert parse_expression("roe_ttm") is parse_expression("$roe_ttm")
    ratio = parse_expression("MA5 / (Mean($close, 5) / $close)")
    assert ratio.inputs[0] is ratio.inputs[1]


def test_questions_about_an_expression():
    assert get_required_fields("earnings_yield * $市值") == ["pe_ttm", "change", "市值"]
    assert is_market_wide("Std(Mask($change, 'SH000300') - CSMean($change), 20) * 2")
    assert not is_market_wide("$change - CSMean($change)") and not is_market_wide("CSRank(CSMean($change))")
    assert is_category("industry") and is_category("Traded($industry)") and not is_category("$industry == 3")


def test_the_engine_imports_neither_torch_nor_qlib():
    script = "import sys, qlib_film.expressions; assert not {'torch', 'qlib', 'polars'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
