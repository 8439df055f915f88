"""The formulas of Kakushadze, "101 Formulaic Alphas" (2016), in this engine's operators.

A fractional window is rounded down, as the paper prescribes. `advN` is the mean volume of N days, and the one industry
field serves as sector, industry and subindustry. Terms that cancel are left out.
"""

import re

_MID = "($high + $low) / 2"
_CLOSE_LOCATION = "(($close - $low) - ($high - $close))"
_ACCELERATION = "((Ref($close, 20) - Ref($close, 10)) / 10 - (Ref($close, 10) - $close) / 10)"


def _mix(first: str, second: str, weight: float) -> str:
    return f"({first} * {weight} + {second} * (1 - {weight}))"


def _neutralise(x: str) -> str:
    return f"GroupDemean({x}, $industry)"


def _follow_trend(window: int) -> str:
    """Return the day's change if its sign has held for `window` days, and otherwise its negative."""
    change = "Delta($close, 1)"
    return f"If((Min({change}, {window}) > 0) | (Max({change}, {window}) < 0), {change}, -{change})"


_FORMULAS = {
    1: "CSRank(IdxMax(SignedPower(If($change < 0, Std($change, 20), $close), 2), 5)) - 0.5",
    2: "-Corr(CSRank(Delta(Log($volume), 2)), CSRank(($close - $open) / $open), 6)",
    3: "-Corr(CSRank($open), CSRank($volume), 10)",
    4: "-Rank(CSRank($low), 9)",
    5: "-CSRank($open - Mean($vwap, 10)) * CSRank($close - $vwap)",
    6: "-Corr($open, $volume, 10)",
    7: "If(adv20 < $volume, -Rank(Abs(Delta($close, 7)), 60) * Sign(Delta($close, 7)), -1)",
    8: "-CSRank(Delta(Sum($open, 5) * Sum($change, 5), 10))",
    9: _follow_trend(5),
    10: f"CSRank({_follow_trend(4)})",
    11: "(CSRank(Max($vwap - $close, 3)) + CSRank(Min($vwap - $close, 3))) * CSRank(Delta($volume, 3))",
    12: "-Sign(Delta($volume, 1)) * Delta($close, 1)",
    13: "-CSRank(Cov(CSRank($close), CSRank($volume), 5))",
    14: "-CSRank(Delta($change, 3)) * Corr($open, $volume, 10)",
    15: "-Sum(CSRank(Corr(CSRank($high), CSRank($volume), 3)), 3)",
    16: "-CSRank(Cov(CSRank($high), CSRank($volume), 5))",
    17: "-CSRank(Rank($close, 10)) * CSRank(Delta(Delta($close, 1), 1)) * CSRank(Rank($volume / adv20, 5))",
    18: "-CSRank(Std(Abs($close - $open), 5) + ($close - $open) + Corr($close, $open, 10))",
    19: "-Sign(Delta($close, 7)) * (1 + CSRank(Sum($change, 250)))",
    20: "-CSRank($open - Ref($high, 1)) * CSRank($open - Ref($close, 1)) * CSRank($open - Ref($low, 1))",
    21: "If(Mean($close, 8) + Std($close, 8) < Mean($close, 2), -1,"
    " If((Mean($close, 2) < Mean($close, 8) - Std($close, 8)) | ($volume / adv20 >= 1), 1, -1))",
    22: "-Delta(Corr($high, $volume, 5), 5) * CSRank(Std($close, 20))",
    23: "If(Mean($high, 20) < $high, -Delta($high, 2), 0)",
    24: "If(Delta(Mean($close, 100), 100) / Ref($close, 100) <= 0.05, Min($close, 100) - $close, -Delta($close, 3))",
    25: "CSRank(-$change * adv20 * $vwap * ($high - $close))",
    26: "-Max(Corr(Rank($volume, 5), Rank($high, 5), 5), 3)",
    27: "If(CSRank(Mean(Corr(CSRank($volume), CSRank($vwap), 6), 2)) > 0.5, -1, 1)",
    28: f"CSScale(Corr(adv20, $low, 5) + {_MID} - $close)",
    29: "Min(CSRank(Min(CSRank(-Delta($close, 5)), 2)), 5) + Rank(Ref(-$change, 6), 5)",
    30: "(1 - CSRank(FullMean(Sign(Delta($close, 1)), 3))) * Sum($volume, 5) / Sum($volume, 20)",
    31: "CSRank(DecayLinear(-CSRank(Delta($close, 10)), 10)) + CSRank(-Delta($close, 3)) + Sign(Corr(adv20, $low, 12))",
    32: "CSScale(Mean($close, 7) - $close) + 20 * CSScale(Corr($vwap, Ref($close, 5), 230))",
    33: "CSRank($open / $close - 1)",
    34: "CSRank(2 - CSRank(Std($change, 2) / Std($change, 5)) - CSRank(Delta($close, 1)))",
    35: "Rank($volume, 32) * (1 - Rank($close + $high - $low, 16)) * (1 - Rank($change, 32))",
    36: "2.21 * CSRank(Corr($close - $open, Ref($volume, 1), 15)) + 0.7 * CSRank($open - $close)"
    " + 0.73 * CSRank(Rank(Ref(-$change, 6), 5)) + CSRank(Abs(Corr($vwap, adv20, 6)))"
    " + 0.6 * CSRank((Mean($close, 200) - $open) * ($close - $open))",
    37: "CSRank(Corr(Ref($open - $close, 1), $close, 200)) + CSRank($open - $close)",
    38: "-CSRank(Rank($close, 10)) * CSRank($close / $open)",
    39: "-CSRank(Delta($close, 7) * (1 - CSRank(DecayLinear($volume / adv20, 9)))) * (1 + CSRank(Sum($change, 250)))",
    40: "-CSRank(Std($high, 10)) * Corr($high, $volume, 10)",
    41: "Sqrt($high * $low) - $vwap",
    42: "CSRank($vwap - $close) / CSRank($vwap + $close)",
    43: "Rank($volume / adv20, 20) * Rank(-Delta($close, 7), 8)",
    44: "-Corr($high, CSRank($volume), 5)",
    # A correlation of two days is 1 or -1; Sign keeps its rounding error out of the rank.
    45: "-CSRank(Mean(Ref($close, 5), 20)) * Corr($close, $volume, 2)"
    " * CSRank(Sign(Corr(Sum($close, 5), Sum($close, 20), 2)))",
    46: f"If({_ACCELERATION} > 0.25, -1, If({_ACCELERATION} < 0, 1, -Delta($close, 1)))",
    47: "CSRank(1 / $close) * $volume / adv20 * $high * CSRank($high - $close) / Mean($high, 5)"
    " - CSRank(Delta($vwap, 5))",
    48: _neutralise("Corr(Delta($close, 1), Delta(Ref($close, 1), 1), 250) * Delta($close, 1) / $close")
    + " / Sum((Delta($close, 1) / Ref($close, 1)) ** 2, 250)",
    49: f"If({_ACCELERATION} < -0.1, 1, -Delta($close, 1))",
    50: "-Max(CSRank(Corr(CSRank($volume), CSRank($vwap), 5)), 5)",
    51: f"If({_ACCELERATION} < -0.05, 1, -Delta($close, 1))",
    52: "-Delta(Min($low, 5), 5) * CSRank(Sum($change, 240) - Sum($change, 20)) * Rank($volume, 5)",
    53: f"-Delta({_CLOSE_LOCATION} / ($close - $low), 9)",
    54: "-($low - $close) / ($low - $high) * ($open / $close) ** 5",
    55: "-Corr(CSRank(($close - Min($low, 12)) / (Max($high, 12) - Min($low, 12))), CSRank($volume), 6)",
    56: "-CSRank(Sum($change, 10) / Sum(Sum($change, 2), 3)) * CSRank($change * $close / $factor * $total_share)",
    57: "($vwap - $close) / DecayLinear(CSRank(IdxMax($close, 30)), 2)",
    58: f"-Rank(DecayLinear(Corr({_neutralise('$vwap')}, $volume, 3), 7), 5)",
    59: f"-Rank(DecayLinear(Corr({_neutralise('$vwap')}, $volume, 4), 16), 8)",
    60: f"CSScale(CSRank(IdxMax($close, 10))) - 2 * CSScale(CSRank({_CLOSE_LOCATION} / ($high - $low) * $volume))",
    61: "CSRank($vwap - Min($vwap, 16)) < CSRank(Corr($vwap, adv180, 17))",
    62: f"-(CSRank(Corr($vwap, Sum(adv20, 22), 9)) < CSRank(2 * CSRank($open) < CSRank({_MID}) + CSRank($high)))",
    63: f"CSRank(DecayLinear(Corr({_mix('$vwap', '$open', 0.318108)}, Sum(adv180, 37), 13), 12))"
    f" - CSRank(DecayLinear(Delta({_neutralise('$close')}, 2), 8))",
    64: f"-(CSRank(Corr(Sum({_mix('$open', '$low', 0.178404)}, 12), Sum(adv120, 12), 16))"
    f" < CSRank(Delta({_mix(_MID, '$vwap', 0.178404)}, 3)))",
    65: f"-(CSRank(Corr({_mix('$open', '$vwap', 0.00817205)}, Sum(adv60, 8), 6)) < CSRank($open - Min($open, 13)))",
    66: f"-CSRank(DecayLinear(Delta($vwap, 3), 7)) - Rank(DecayLinear(($low - $vwap) / ($open - {_MID}), 11), 6)",
    67: f"-CSRank($high - Min($high, 2)) ** CSRank(Corr({_neutralise('$vwap')}, {_neutralise('adv20')}, 6))",
    68: f"-(Rank(Corr(CSRank($high), CSRank(adv15), 8), 13) < CSRank(Delta({_mix('$close', '$low', 0.518371)}, 1)))",
    69: f"-CSRank(Max(Delta({_neutralise('$vwap')}, 2), 4))"
    f" ** Rank(Corr({_mix('$close', '$vwap', 0.490655)}, adv20, 4), 9)",
    70: f"-CSRank(Delta($vwap, 1)) ** Rank(Corr({_neutralise('$close')}, adv50, 17), 17)",
    71: "Greater(Rank(DecayLinear(Corr(Rank($close, 3), Rank(adv180, 12), 18), 4), 15),"
    " Rank(DecayLinear(CSRank($low + $open - 2 * $vwap) ** 2, 16), 4))",
    72: f"CSRank(DecayLinear(Corr({_MID}, adv40, 8), 10))"
    " / CSRank(DecayLinear(Corr(Rank($vwap, 3), Rank($volume, 18), 6), 2))",
    73: "-Greater(CSRank(DecayLinear(Delta($vwap, 4), 2)), Rank(DecayLinear("
    f"-Delta({_mix('$open', '$low', 0.147155)}, 2) / {_mix('$open', '$low', 0.147155)}, 3), 16))",
    74: "-(CSRank(Corr($close, Sum(adv30, 37), 15))"
    f" < CSRank(Corr(CSRank({_mix('$high', '$vwap', 0.0261661)}), CSRank($volume), 11)))",
    75: "CSRank(Corr($vwap, $volume, 4)) < CSRank(Corr(CSRank($low), CSRank(adv50), 12))",
    76: "-Greater(CSRank(DecayLinear(Delta($vwap, 1), 11)),"
    f" Rank(DecayLinear(Rank(Corr({_neutralise('$low')}, adv81, 8), 19), 17), 19))",
    77: f"Less(CSRank(DecayLinear({_MID} - $vwap, 20)), CSRank(DecayLinear(Corr({_MID}, adv40, 3), 5)))",
    78: f"CSRank(Corr(Sum({_mix('$low', '$vwap', 0.352233)}, 19), Sum(adv40, 19), 6))"
    " ** CSRank(Corr(CSRank($vwap), CSRank($volume), 5))",
    79: f"CSRank(Delta({_neutralise(_mix('$close', '$open', 0.60733))}, 1))"
    " < CSRank(Corr(Rank($vwap, 3), Rank(adv150, 9), 14))",
    80: f"-CSRank(Sign(Delta({_neutralise(_mix('$open', '$high', 0.868128))}, 4))) ** Rank(Corr($high, adv10, 5), 5)",
    81: "-(CSRank(FullMean(Log(CSRank(Corr($vwap, Sum(adv10, 49), 8))), 14))"
    " < CSRank(Corr(CSRank($vwap), CSRank($volume), 5)))",
    82: "-Less(CSRank(DecayLinear(Delta($open, 1), 14)),"
    f" Rank(DecayLinear(Corr({_neutralise('$volume')}, $open, 17), 6), 13))",
    83: "CSRank(Ref(($high - $low) / Mean($close, 5), 2)) * CSRank($volume)"
    " / (($high - $low) / Mean($close, 5) / ($vwap - $close))",
    84: "SignedPower(Rank($vwap - Max($vwap, 15), 20), Delta($close, 4))",
    85: f"CSRank(Corr({_mix('$high', '$close', 0.876703)}, adv30, 9))"
    f" ** CSRank(Corr(Rank({_MID}, 3), Rank($volume, 10), 7))",
    86: "-(Rank(Corr($close, Sum(adv20, 14), 6), 20) < CSRank($close - $vwap))",
    87: f"-Greater(CSRank(DecayLinear(Delta({_mix('$close', '$vwap', 0.369701)}, 1), 2)),"
    f" Rank(DecayLinear(Abs(Corr({_neutralise('adv81')}, $close, 13)), 4), 14))",
    88: "Less(CSRank(DecayLinear(CSRank($open) + CSRank($low) - (CSRank($high) + CSRank($close)), 8)),"
    " Rank(DecayLinear(Corr(Rank($close, 8), Rank(adv60, 20), 8), 6), 2))",
    89: f"Rank(DecayLinear(Corr($low, adv10, 6), 5), 3) - Rank(DecayLinear(Delta({_neutralise('$vwap')}, 3), 10), 15)",
    90: f"-CSRank($close - Max($close, 4)) ** Rank(Corr({_neutralise('adv40')}, $low, 5), 3)",
    91: "CSRank(DecayLinear(Corr($vwap, adv30, 4), 2))"
    f" - Rank(DecayLinear(DecayLinear(Corr({_neutralise('$close')}, $volume, 9), 16), 3), 4)",
    92: f"Less(Rank(DecayLinear({_MID} + $close < $low + $open, 14), 18),"
    " Rank(DecayLinear(Corr(CSRank($low), CSRank(adv30), 7), 6), 6))",
    93: f"Rank(DecayLinear(Corr({_neutralise('$vwap')}, adv81, 17), 19), 7)"
    f" / CSRank(DecayLinear(Delta({_mix('$close', '$vwap', 0.524434)}, 2), 16))",
    94: "-CSRank($vwap - Min($vwap, 11)) ** Rank(Corr(Rank($vwap, 19), Rank(adv60, 4), 18), 2)",
    95: f"CSRank($open - Min($open, 12)) < Rank(CSRank(Corr(Sum({_MID}, 19), Sum(adv40, 19), 12)), 11)",
    96: "-Greater(Rank(DecayLinear(Corr(CSRank($vwap), CSRank($volume), 3), 4), 8),"
    " Rank(DecayLinear(IdxMax(FillNa(Corr(Rank($close, 7), Rank(adv60, 4), 3), 0), 12), 14), 13))",
    97: "Rank(DecayLinear(Rank(Corr(Rank($low, 7), Rank(adv60, 17), 4), 18), 15), 6)"
    f" - CSRank(DecayLinear(Delta({_neutralise(_mix('$low', '$vwap', 0.721001))}, 3), 20))",
    98: "CSRank(DecayLinear(Corr($vwap, Sum(adv5, 26), 4), 7))"
    " - CSRank(DecayLinear(Rank(IdxMin(Corr(CSRank($open), CSRank(adv15), 20), 8), 6), 8))",
    99: f"-(CSRank(Corr(Sum({_MID}, 19), Sum(adv60, 19), 8)) < CSRank(Corr($low, $volume, 6)))",
    100: f"(CSScale({_neutralise('Corr($close, CSRank(adv20), 5) - CSRank(IdxMin($close, 30))')})"
    f" - 1.5 * CSScale({_neutralise(f'CSRank({_CLOSE_LOCATION} / ($high - $low) * $volume)')})) * $volume / adv20",
    101: "($close - $open) / ($high - $low + 0.001)",
}
ALPHA101 = {
    f"alpha{number:03}": re.sub(r"adv(\d+)", r"Mean($volume, \1)", formula) for number, formula in _FORMULAS.items()
}
