"""Qlib records, strategies and the exchange. Each is imported on first use, so that planning orders loads no report."""

from importlib import import_module
from typing import Any

from qlib_film.qlib_adapter import import_gym_quietly

import_gym_quietly()

_MODULES = {
    "AShareExchange": "backtest.exchange",
    "FactorRecord": "evaluation.factor_record",
    "FilmRecord": "evaluation.film_record",
    "IndexEnhancementStrategy": "backtest.enhancement",
    "PortAnaRecord": "evaluation.portfolio_record",
    "RankingRecord": "evaluation.signal_records",
    "ReportRecord": "evaluation.report_record",
    "SigAnaRecord": "evaluation.signal_records",
    "TopRankStrategy": "backtest.strategy",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"qlib_film.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
