"""Built-in features beyond the FiLM paper's. Their windows count traded days, of which a year has 240."""

_FLOAT_VALUE = "(100 * $close * $volume / $turn)"


def _expand_windows(name: str, windows: tuple[int, ...], formula: str) -> dict[str, str]:
    return {f"{name}{window}": formula.format(n=window) for window in windows}


def _format_correlation(x: str, y: str) -> str:
    covariance = f"FullMean({x} * {y}, {{n}}) - FullMean({x}, {{n}}) * FullMean({y}, {{n}})"
    return f"({covariance}) / (FullStd({x}, {{n}}) * FullStd({y}, {{n}}) + 1e-9)"


def _format_skewness(x: str) -> str:
    mean, std = f"FullMean({x}, {{n}})", f"(FullStd({x}, {{n}}) + 1e-6)"
    return f"(FullMean({x} * {x} * {x}, {{n}}) - {mean} * (3 * {std} * {std} + {mean} * {mean})) / {std} ** 3"


def _format_surprise(trailing: str) -> str:
    """At a report, a trailing year changes by the new quarter less the same quarter a year before."""
    return f"ValueWhen(Delta({trailing}, 1), Delta({trailing}, 1), 240)"


def _format_growth(current: str, previous: str) -> str:
    return f"({current} - {previous}) / (Abs({current}) + Abs({previous}))"


_FORMULAS = {
    **_expand_windows("ret", (60, 120), "$close / Ref($close, {n}) - 1"),
    **_expand_windows("overnight", (1, 20, 120), "FullMean(Log($open / Ref($close, 1)), {n})"),
    **_expand_windows("intraday", (1, 5, 20, 120), "FullMean(Log($close / $open), {n})"),
    **_expand_windows("gap_size", (20,), "FullMean(Abs($open / Ref($close, 1) - 1), {n})"),
    **_expand_windows("vwap_gap", (1, 5, 20, 60), "FullMean($close / $vwap - 1, {n})"),
    **_expand_windows("vwap_place", (20,), "FullMean(($high + $low) / $vwap, {n})"),
    **_expand_windows("range", (5, 20), "FullMean($high / $low - 1, {n})"),
    **_expand_windows("range_spread", (20,), "FullStd($high / $low - 1, {n})"),
    **_expand_windows("upper_shadow", (20,), "FullMean($high / Greater($open, $close), {n})"),
    **_expand_windows("lower_shadow", (20,), "FullMean(Less($open, $close) / $low, {n})"),
    **_expand_windows("max_ret", (20,), "Max($change, {n})"),
    **_expand_windows("skew", (60,), _format_skewness("$change")),
    **_expand_windows("vol", (240,), "FullStd($change, {n})"),
    **_expand_windows("below_high", (20, 240), "$close / Max($close, {n})"),
    **_expand_windows("calm_ret", (120,), "FullMean($change / ($high / $low - 0.98), {n})"),
    **_expand_windows("busy_ret", (20, 60), "FullMean($change * $turn, {n}) / FullMean($turn, {n})"),
    **_expand_windows("turn", (1, 5, 240), "FullMean($turn, {n})"),
    **_expand_windows("turn_surge", (60, 240), "FullMean($turn, {n} / 12) / FullMean($turn, {n})"),
    **_expand_windows("turn_spread", (20, 60), "FullStd($turn, {n}) / FullMean($turn, {n})"),
    **_expand_windows("price_turn", (20, 60), _format_correlation("Log($close)", "$turn")),
    **_expand_windows("ret_turn", (20,), _format_correlation("$change", "$turn")),
    **_expand_windows("turn_then_ret", (60,), _format_correlation("$change", "Ref($turn, 1)")),
    **_expand_windows("amount_spread", (20,), "FullStd($close * $volume, {n})"),
    **_expand_windows("illiquidity", (20,), "FullMean(Abs($change) / ($close * $volume), {n})"),
    "momentum": "Ref($close, 20) / Ref($close, 240) - 1",
    "float_size": f"Log{_FLOAT_VALUE}",
    "price": "$close / $factor",
    "earnings_yield": "1 / pe_ttm",
    "book_yield": "1 / pb_mrq",
    "sales_yield": "1 / ps_ttm",
    "earnings_yield_change": "Delta(1 / pe_ttm, 60)",
    "profit_growth": _format_growth("$net_profit_ttm", "Ref($net_profit_ttm, 240)"),
    "profit_surprise": f"{_format_surprise('$net_profit_ttm')} / {_FLOAT_VALUE}",
    "quarter_growth": _format_growth("$net_profit_ttm", f"($net_profit_ttm - {_format_surprise('$net_profit_ttm')})"),
    "roe_surprise": _format_surprise("$roe_ttm"),
    "margin_change": "Delta($gp_margin, 240)",
    "report_gap": "ValueWhen(Delta($net_profit, 1), $low / Ref($close, 1), 240)",
    "report_age": "DaysSince(Delta($net_profit, 1), 240)",
}
EXTENDED = {name: f"Traded({formula})" for name, formula in _FORMULAS.items()}
