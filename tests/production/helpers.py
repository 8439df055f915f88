"""Record small runs in-process, and run commands on them."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
from qlib.model.trainer import task_train

from qlib_film.cli import main
from qlib_film.experiments.run_store import RunStore

RIDGE = {
    "class": "LinearModel",
    "module_path": "qlib.contrib.model.linear",
    "kwargs": {"estimator": "ridge", "alpha": 9},
}
SEGMENTS = {
    "train": ["2019-01-01", "2019-12-31"],
    "valid": ["2020-01-01", "2020-03-31"],
    "test": ["2020-04-01", "2020-12-31"],
}
HANDLER_OPTIONS = {
    "start_time": "2019-01-01",
    "window": 2,
    "horizon": 5,
    "learn_sampling": 2,
    "features": ["ret5", "turn20"],
    "fundamentals": ["roe_avg"],
}
TOP_RANK = {
    "class": "TopRankStrategy",
    "module_path": "qlib_film.evaluation",
    "kwargs": {"signal": "<PRED>", "topk": 6},
}


def make_task(model=RIDGE, strategy=TOP_RANK, segments=SEGMENTS, backtest=None, **handler_options):
    handler = {"class": "FilmHandler", "module_path": "qlib_film.handlers", "kwargs": HANDLER_OPTIONS | handler_options}
    dataset = {"handler": handler, "segments": segments}
    portfolio = {"strategy": strategy, "backtest": {"benchmark": "CSI_ALL_EW", "account": 1e7} | (backtest or {})}
    return {
        "model": model,
        "dataset": {"class": "PanelDataset", "module_path": "qlib_film.handlers", "kwargs": dataset},
        "portfolio": portfolio,
        "record": [
            {"class": "SignalRecord", "module_path": "qlib.workflow.record_temp"},
            {"class": "PortAnaRecord", "module_path": "qlib_film.evaluation", "kwargs": {"config": "<portfolio>"}},
        ],
    }


def record_task(experiment, task, data_directory, recorder="mlflow.db"):
    """Do what `qrun` does, and return the RunResult."""
    store = RunStore(str(recorder), create=True)
    config = {"qlib_init": {"provider_uri": str(Path(data_directory).resolve()), "kernels": 1}, "task": task}
    store.init_qlib(config, logging_level="ERROR")
    recorder = task_train(copy.deepcopy(task), experiment)
    recorder.save_objects(config=config)
    return store.find([recorder.id])[0]


def run_cli(*arguments):
    """Return the exit status, or the error message."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as exit_request:
        return exit_request.code


def write_holdings(shares, path="holdings.csv"):
    pd.DataFrame(shares.items(), columns=["code", "shares"]).to_csv(path, index=False)
    return path


def list_orders(orders):
    """Return (instrument, side, shares) in order. The parts of an order that exceeds the board's maximum are added."""
    return list(orders.groupby(["instrument", "side"], sort=False)["shares"].sum().items())


def change_field(data_directory, field, day_count, function, pattern="s[hz]*"):
    """Apply `function` to the values of `field` on the calendar's last `day_count` days."""
    first_day = len(Path(data_directory, "calendars/day.txt").read_text().split()) - day_count
    for path in Path(data_directory).glob(f"features/{pattern}/{field}.day.bin"):
        content = np.fromfile(path, "<f4")
        start = max(first_day - int(content[0]), 0) + 1
        content[start:] = function(content[start:])
        content.tofile(path)


def truncate_field(data_directory, field, day_count, pattern="s[hz]*"):
    change_field(data_directory, field, day_count, lambda values: np.nan, pattern)
