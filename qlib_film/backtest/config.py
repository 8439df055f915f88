"""PortAnaRecord's `config`: validation, and the strategy and trading days that it describes."""

import copy
import inspect
from typing import Any, NamedTuple

import pandas as pd
from pydantic import Field, PositiveFloat
from qlib.backtest.position import Position
from qlib.utils import fill_placeholder

from qlib_film.backtest.exchange import ExchangeOptions
from qlib_film.backtest.qlib_strategy import QlibStrategyAdapter
from qlib_film.backtest.strategy import PlannedStrategy
from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.market.calendar import get_day_range
from qlib_film.market.reader import QlibDataReader
from qlib_film.options import Options
from qlib_film.portfolio.schedule import Frequency
from qlib_film.qlib_adapter import resolve_config

SIGNAL_PLACEHOLDER = "<PRED>"
# Recorded positions name this class, which therefore lies in a higher layer.
POSITION_TYPE = "qlib_film.evaluation.position.OrderedPosition"


class BacktestOptions(Options):
    benchmark: str
    account: PositiveFloat = 1e8
    start_time: Any = None
    end_time: Any = None
    exchange_kwargs: dict[str, Any] = Field(default={})

    def find_trading_days(self, reader: QlibDataReader, first_signal_date: Any = None) -> range:
        """Return the days from `start_time`, but after the first signal, to `end_time`."""
        requested = get_day_range(reader.days, self.start_time, self.end_time)
        first_day = get_day_range(reader.days, None, first_signal_date).stop if first_signal_date else 0
        if not (days := range(max(requested.start, first_day), requested.stop)):
            raise InputError(
                f"The backtest has no day to trade on after its first signal; the data ends on {reader.days[-1]}. "
                "Start the test segment or the backtest earlier."
            )
        return days


def replace_signal_source(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with the recorded scores as the signal, where Qlib would predict from a model and a dataset."""
    strategy = config.get("strategy", {})
    arguments = dict(strategy.get("kwargs") or {})
    if isinstance(arguments.get("signal"), list | tuple):
        arguments["signal"] = SIGNAL_PLACEHOLDER
    elif {"model", "dataset"} <= arguments.keys():
        del arguments["model"], arguments["dataset"]
        arguments["signal"] = SIGNAL_PLACEHOLDER
    return config | {"strategy": strategy | {"kwargs": arguments}}


class PortfolioConfig(NamedTuple):
    """`strategy_options` is None for a strategy class without an `options_type`, as Qlib's are."""

    backtest: BacktestOptions
    exchange: ExchangeOptions
    strategy_type: Any
    strategy_arguments: dict[str, Any]
    strategy_options: Any

    @classmethod
    def parse(cls, config: dict[str, Any], **strategy_overrides: Any) -> "PortfolioConfig":
        for name in config.keys() - {"strategy", "backtest"}:
            raise make_unknown_name_error("PortAnaRecord config entry", name, ["strategy", "backtest"])
        backtest = BacktestOptions.parse("backtest", config.get("backtest", {}))
        exchange = ExchangeOptions.parse("exchange_kwargs", backtest.exchange_kwargs)
        strategy_type, arguments = resolve_config(replace_signal_source(config)["strategy"])
        arguments, options = arguments | strategy_overrides, None
        if hasattr(strategy_type, "options_type"):
            given = {name: value for name, value in arguments.items() if name != "signal"}
            options = strategy_type.options_type.parse(strategy_type.__name__, given)
        try:
            inspect.signature(strategy_type).bind(**arguments)
        except TypeError as error:
            raise InputError(f"The kwargs of {strategy_type.__name__} are not valid: {error}.") from None
        return cls(backtest, exchange, strategy_type, arguments, options)

    @property
    def frequency(self) -> Frequency:
        return getattr(self.strategy_options, "rebalance", "signal")

    def create_strategy(self, scores: pd.Series | pd.DataFrame) -> PlannedStrategy:
        signal = scores.to_frame("score") if isinstance(scores, pd.Series) else scores
        arguments = fill_placeholder(copy.deepcopy(self.strategy_arguments), {SIGNAL_PLACEHOLDER: signal})
        try:
            strategy = self.strategy_type(**arguments)
        except TypeError as error:
            raise InputError(f"Cannot create {self.strategy_type.__name__} from its kwargs: {error}") from error
        if isinstance(strategy, PlannedStrategy):
            strategy.benchmark = self.backtest.benchmark
            return strategy
        position_type: type[Position] = resolve_config(POSITION_TYPE)[0]
        return QlibStrategyAdapter(signal, strategy, position_type)
