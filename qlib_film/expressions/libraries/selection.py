"""Stock-selection factors of the flagship workflows. Their windows count traded days, of which a year has 240.

They use no index series, so they work on any pool. The market's return is the mean over that day's pool.
"""

_MARKET = "CSMean($change)"
_EXCESS = f"($change - {_MARKET})"
_RANGE = "($high / $low - 1)"
_GAP = "($open / Ref($close, 1) - 1)"
_NEW_REPORT = "Delta($net_profit, 1)"
_SURPRISE = "ValueWhen(Delta($net_profit_ttm, 1), Delta($net_profit_ttm, 1), 240)"

_OVER_TRADED_DAYS = {
    "sales_growth60": "Delta(Log($close * sales_yield), 60)",
    "sales_growth240": "Delta(Log($close * sales_yield), 240)",
    "book_growth": "Delta(Log($close * book_yield), 240)",
    "float_growth": "Delta(Log($volume / $turn), 240)",
    "earnings_yield_score": "(earnings_yield - Mean(earnings_yield, 240)) / Std(earnings_yield, 240)",
    "standard_surprise": f"{_SURPRISE} / (Mean(Abs({_SURPRISE}), 480) + 1)",
    "surprise_change": f"Delta({_SURPRISE}, 65) / ($close * $volume / $turn)",
    "profit_breakout": "($net_profit_ttm - Ref(Max($net_profit_ttm, 420), 65)) / (Std($net_profit_ttm, 480) + 1)",
    "margin_surprise": "ValueWhen(Delta($gp_margin, 1), Delta($gp_margin, 1), 240)",
    "report_overnight": f"ValueWhen({_NEW_REPORT}, {_GAP}, 240)",
    "gain_overhang20": "$close * Sum($turn, 20) / Sum($vwap * $turn, 20)",
    "gain_overhang120": "$close * Sum($turn, 120) / Sum($vwap * $turn, 120)",
    "surge_share240": "Mean($change > 0.095, 240)",
    "upside_share60": "Sum(Greater($change, 0) ** 2, 60) / Sum($change ** 2, 60)",
    "ret3": "$close / Ref($close, 3) - 1",
    "ret10": "$close / Ref($close, 10) - 1",
    "seasonal_return": "Ref($close, 222) / Ref($close, 244) - 1",
    "long_reversal": "Ref($close, 240) / Ref($close, 720) - 1",
    "above_low240": "$close / Min($close, 240)",
    "close_location": "($close - $low + 1e-6) / ($high - $low + 2e-6)",
    "range_price20": f"Corr({_RANGE}, $close, 20)",
    "range_turn20": f"Corr({_RANGE}, $turn, 20)",
    "range_per_turn20": f"Mean({_RANGE}, 20) / Mean($turn, 20)",
    "gap_turn20": f"Corr(Abs({_GAP}), Ref($turn, 1), 20)",
    "gap_body60": f"Corr({_GAP}, $close / $open, 60)",
    "vwap_gap_spread20": f"Std($close / $vwap, 20) / Mean({_RANGE}, 20)",
    "vwap_gap_then_gap60": f"Corr(Ref($close / $vwap, 1), {_GAP}, 60)",
    "high_volume5": "Corr($high, $volume, 5)",
    "listing_age": "Count($close, 720)",
}
# These windows count calendar rows, so that the market's return is needed for a bounded number of days.
_AGAINST_MARKET = {
    "market_corr20": f"Corr($change, {_MARKET}, 20)",
    "market_corr120": f"Corr($change, {_MARKET}, 120)",
    "excess_size5": f"Mean(Abs({_EXCESS}), 5)",
    "excess_vol20": f"Std({_EXCESS}, 20)",
    "win_share120": f"Mean(Sign({_EXCESS}), 120)",
    "small_move_momentum": f"Ref(Sum(If(Abs({_EXCESS}) < 0.03, {_EXCESS}, 0), 220), 20)",
    "large_move_ret60": f"Sum(If(Abs({_EXCESS}) > 0.04, {_EXCESS}, 0), 60)",
    "low_turn_ret20": f"Sum(If($turn < Mean($turn, 20), {_EXCESS}, 0), 20)",
    "report_return": f"ValueWhen(Ref({_NEW_REPORT}, 1), Sum({_EXCESS}, 3), 240)",
    "report_drift": f"Sum(If(Abs({_NEW_REPORT}) > 0, {_EXCESS}, 0), 240)",
}
_BY_INDUSTRY = {
    **{
        f"industry_{name}": f"CSRank({name}) - GroupDemean(CSRank({name}), $industry)"
        for name in ("ret5", "ret20", "ret120", "turn_surge240", "quarter_growth")
    },
    **{
        f"relative_{name.lstrip('$')}": f"GroupRank({name}, $industry)"
        for name in ("ret20", "turn20", "earnings_yield", "book_yield", "$roe_ttm", "quarter_growth")
    },
}
SELECTION = {name: f"Traded({formula})" for name, formula in _OVER_TRADED_DAYS.items()} | _AGAINST_MARKET | _BY_INDUSTRY
