"""The strategy and costs of a recorded task."""

import copy
from typing import Any

from qlib.utils import fill_placeholder

from qlib_film.backtest.config import BacktestOptions
from qlib_film.backtest.exchange import ExchangeOptions

_DEFAULT_STRATEGY = {"class": "TopRankStrategy", "module_path": "qlib_film.evaluation", "kwargs": {"signal": "<PRED>"}}
_DEFAULT_BENCHMARK = "SH000300"


def _find_record_config(task: dict[str, Any]) -> dict[str, Any] | None:
    placeholders = {f"<{name}>": f"<{name}>" for name in ("MODEL", "DATASET", "PRED")}
    records = fill_placeholder(copy.deepcopy(task), placeholders).get("record", [])
    for record in [records] if isinstance(records, dict) else records:
        config = record.get("kwargs", {}).get("config") if isinstance(record, dict) else None
        if isinstance(config, dict) and "strategy" in config:
            return config
    return None


def get_portfolio_config(task: dict[str, Any]) -> dict[str, Any]:
    """Return the `config` of the task's portfolio record; by default, that of TopRankStrategy.

    Options that only Qlib's own executor and exchange have are left out.
    """
    config = _find_record_config(task) or task.get("portfolio") or {}
    backtest: dict[str, Any] = {"benchmark": _DEFAULT_BENCHMARK} | {
        name: value
        for name, value in config.get("backtest", {}).items()
        if name in BacktestOptions.model_fields and value is not None
    }
    exchange = backtest.get("exchange_kwargs", {})
    backtest["exchange_kwargs"] = {name: exchange[name] for name in exchange.keys() & ExchangeOptions.model_fields}
    return {"strategy": config.get("strategy", _DEFAULT_STRATEGY), "backtest": backtest}
