"""The FiLM paper's features, with its equation numbers. Their windows count traded days."""

from qlib_film.data.tables import VALUATION_FIELDS

_FORMULAS = {
    "ret1": "$change",  # 2
    "ret5": "$close / Ref($close, 5) - 1",
    "ret20": "$close / Ref($close, 20) - 1",
    "vol20": "FullStd($change, 20)",  # 3
    "vol60": "FullStd($change, 60)",
    "ma5_20": "FullMean($close, 5) / FullMean($close, 20) - 1",  # 4
    "ma20_60": "FullMean($close, 20) / FullMean($close, 60) - 1",
    "volume_ratio": "$volume * $factor / (Ref(FullMean($volume * $factor, 20), 1) + 1e-8)",  # 5
    "turn20": "FullMean($turn, 20)",  # 6
    "hl_range": "($high - $low) / ($close + 1e-8)",  # 7
    "rsi14": "100 - 100 / (1 + FullMean(Greater($change, 0), 14) / (FullMean(Greater(-$change, 0), 14) + 1e-8))",  # 8
    "pct_chg": "100 * $change",
}
FILM_FEATURES = {name: f"Traded({formula})" for name, formula in _FORMULAS.items()}
# BaoStock gives 0 for a ratio that it lacks.
VALUATION_RATIOS = {name: f"Traded(If(${name}, ${name}, NaN))" for name in VALUATION_FIELDS}
FILM_FUNDAMENTALS = {
    name: VALUATION_RATIOS.get(name, f"Traded(${name})")
    for name in ("roe_avg", "np_margin", "gp_margin", "net_profit", "eps_ttm", "pe_ttm", "pb_mrq", "ps_ttm")
}
