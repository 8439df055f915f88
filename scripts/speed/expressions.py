"""The Alpha158 rows: our engine, which also reads the files, against qweave and KunQuant on arrays in memory.

The peers are not dependencies: `pip install qweave KunQuant`. KunQuant needs a C++ compiler, whose time is not counted.
Each side is timed on its second call, so that none pays for loading code or for memory that is new to the machine.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from qlib_film.expressions import evaluate_panel, get_library
from qlib_film.market.reader import QlibDataReader
from qlib_film.parallel import MAX_THREADS, get_thread_count
from speed.inputs import Inputs, Stopwatch

STOCK_COUNT, DAY_COUNT = 512, 1500
_FIELDS = ("open", "high", "low", "close", "volume", "vwap")
_WINDOWS = [5, 10, 20, 30, 60]
# The three engines define these alike on windows without gaps.
_COMPARED = ("KMID", "ROC20", "MA60", "STD20", "MAX30", "CNTP10", "SUMP20")
_KUNQUANT_BLOCK = 8


def _select_bars(inputs: Inputs, thread_count: str) -> tuple[QlibDataReader, list[str], range]:
    """Limit the threads, and return the last days of the stocks that traded on most of them."""
    os.environ["OMP_NUM_THREADS"] = thread_count
    os.environ["RAYON_NUM_THREADS"] = os.environ["POLARS_MAX_THREADS"] = str(get_thread_count(MAX_THREADS))
    reader = QlibDataReader(inputs.qlib_directory)
    codes, days = list(reader.read_pool("csi_all")), range(len(reader.days))[-DAY_COUNT:]
    traded_counts = np.isfinite(reader.read_many(codes, "close", days.start, days.stop)).sum(axis=1)
    count = min(STOCK_COUNT, len(codes) // _KUNQUANT_BLOCK * _KUNQUANT_BLOCK)
    return reader, sorted(codes[index] for index in np.argsort(-traded_counts, kind="stable")[:count]), days


def _time_second_call(watch: Stopwatch, function: Callable[..., Any], *arguments: Any) -> Any:
    function(*arguments)
    with watch:
        return function(*arguments)


def _select_compared(reader: QlibDataReader, codes: list[str], days: range, values: dict[str, Any]) -> np.ndarray:
    """Return the last day's values, of shape (stocks, days) each, for the stocks that have no gap."""
    is_complete = np.isfinite(reader.read_many(codes, "close", days.start, days.stop)).all(axis=1)
    return np.array([values[name][is_complete, -1] for name in _COMPARED])


def alpha158_ours(inputs: Inputs, watch: Stopwatch, _peer: str, thread_count: str) -> np.ndarray:
    reader, codes, days = _select_bars(inputs, thread_count)
    names = list(get_library("alpha158"))
    panel = _time_second_call(watch, evaluate_panel, reader, names, codes, days.start, days.stop)
    return _select_compared(reader, codes, days, dict(zip(names, panel, strict=True)))


def _run_qweave(bars: dict[str, np.ndarray], watch: Stopwatch) -> dict[str, Any]:
    import polars as pl
    import qweave

    stocks, days = np.indices(bars["close"].shape)
    columns = {name: values.ravel().astype(np.float64) for name, values in bars.items()}
    frame = pl.DataFrame({"stock": stocks.ravel(), "day": days.ravel()} | columns)
    result = _time_second_call(watch, qweave.compute_alphas, frame, "stock", "day", qweave.qlib_alpha158({}))
    return {name: result[name].to_numpy().reshape(stocks.shape) for name in _COMPARED}


def _run_kunquant(bars: dict[str, np.ndarray], watch: Stopwatch) -> dict[str, Any]:
    """Use float32 and the blocked layout, its fastest settings."""
    from KunQuant.Driver import KunCompilerConfig
    from KunQuant.jit import cfake
    from KunQuant.Op import Builder, Input, Output
    from KunQuant.predefined.Alpha158 import AllData
    from KunQuant.runner import KunRunner
    from KunQuant.Stage import Function

    with (builder := Builder()):
        series = {name: Input(name) for name in _FIELDS}
        data = AllData(**series)
        prices = [(name.upper(), series[name]) for name in ("open", "high", "low", "vwap")]
        config = {"kbar": {}, "price": {"windows": [0], "feature": prices}, "rolling": {"windows": _WINDOWS}}
        for value, name in zip(*data.build(config), strict=True):
            Output(value, name)
    options = KunCompilerConfig(blocking_len=_KUNQUANT_BLOCK, partition_factor=4)
    library = cfake.compileit([("alpha158", Function(builder.ops), options)], "alpha158", cfake.CppCompilerConfig())
    thread_count, day_count = get_thread_count(MAX_THREADS), bars["close"].shape[1]
    executor = (
        KunRunner.createMultiThreadExecutor(thread_count)
        if thread_count > 1
        else KunRunner.createSingleThreadExecutor()
    )
    blocks = {name: values.reshape(-1, _KUNQUANT_BLOCK, day_count).mT.copy() for name, values in bars.items()}
    result = _time_second_call(watch, KunRunner.runGraph, executor, library.getModule("alpha158"), blocks, 0, day_count)
    return {name: result[name].mT.reshape(-1, day_count) for name in _COMPARED}


def alpha158_peer(inputs: Inputs, watch: Stopwatch, peer: str, thread_count: str) -> np.ndarray:
    reader, codes, days = _select_bars(inputs, thread_count)
    bars = {name: reader.read_many(codes, name, days.start, days.stop) for name in _FIELDS}
    values = {"qweave": _run_qweave, "kunquant": _run_kunquant}[peer](bars, watch)
    return _select_compared(reader, codes, days, values)
