"""Qlib's Alpha158, with Qlib's names and in its order. Their windows count calendar days."""

_RANGE = "($high - $low + 1e-12)"
_VOLUME = "($volume + 1e-12)"
_MOVED_VOLUME = "Abs($close / Ref($close, 1) - 1) * $volume"
_UP_DAYS, _DOWN_DAYS = "Mean($close > Ref($close, 1), {n})", "Mean($close < Ref($close, 1), {n})"

_DAILY_FORMULAS = {
    "KMID": "($close - $open) / $open",
    "KLEN": "($high - $low) / $open",
    "KMID2": f"($close - $open) / {_RANGE}",
    "KUP": "($high - Greater($open, $close)) / $open",
    "KUP2": f"($high - Greater($open, $close)) / {_RANGE}",
    "KLOW": "(Less($open, $close) - $low) / $open",
    "KLOW2": f"(Less($open, $close) - $low) / {_RANGE}",
    "KSFT": "(2 * $close - $high - $low) / $open",
    "KSFT2": f"(2 * $close - $high - $low) / {_RANGE}",
    **{f"{field.upper()}0": f"${field} / $close" for field in ("open", "high", "low", "vwap")},
}


def _format_strength(prefix: str, field: str) -> dict[str, str]:
    """Return the gains, the losses and their difference, each over the total movement of `field`."""
    change = f"{field} - Ref({field}, 1)"
    gains, losses = f"Sum(Greater({change}, 0), {{n}})", f"Sum(Greater(Ref({field}, 1) - {field}, 0), {{n}})"
    total = f"(Sum(Abs({change}), {{n}}) + 1e-12)"
    return {
        f"{prefix}P": f"{gains} / {total}",
        f"{prefix}N": f"{losses} / {total}",
        f"{prefix}D": f"({gains} - {losses}) / {total}",
    }


_WINDOW_FORMULAS = {
    "ROC": "Ref($close, {n}) / $close",
    "MA": "Mean($close, {n}) / $close",
    "STD": "Std($close, {n}) / $close",
    "BETA": "Slope($close, {n}) / $close",
    "RSQR": "Rsquare($close, {n})",
    "RESI": "Resi($close, {n}) / $close",
    "MAX": "Max($high, {n}) / $close",
    "MIN": "Min($low, {n}) / $close",
    "QTLU": "Quantile($close, {n}, 0.8) / $close",
    "QTLD": "Quantile($close, {n}, 0.2) / $close",
    "RANK": "Rank($close, {n})",
    "RSV": "($close - Min($low, {n})) / (Max($high, {n}) - Min($low, {n}) + 1e-12)",
    "IMAX": "IdxMax($high, {n}) / {n}",
    "IMIN": "IdxMin($low, {n}) / {n}",
    "IMXD": "(IdxMax($high, {n}) - IdxMin($low, {n})) / {n}",
    "CORR": "Corr($close, Log($volume + 1), {n})",
    "CORD": "Corr($close / Ref($close, 1), Log($volume / Ref($volume, 1) + 1), {n})",
    "CNTP": _UP_DAYS,
    "CNTN": _DOWN_DAYS,
    "CNTD": f"{_UP_DAYS} - {_DOWN_DAYS}",
    **_format_strength("SUM", "$close"),
    "VMA": f"Mean($volume, {{n}}) / {_VOLUME}",
    "VSTD": f"Std($volume, {{n}}) / {_VOLUME}",
    "WVMA": f"Std({_MOVED_VOLUME}, {{n}}) / (Mean({_MOVED_VOLUME}, {{n}}) + 1e-12)",
    **_format_strength("VSUM", "$volume"),
}
ALPHA158 = _DAILY_FORMULAS | {
    f"{name}{window}": formula.format(n=window)
    for name, formula in _WINDOW_FORMULAS.items()
    for window in (5, 10, 20, 30, 60)
}
