"""Time each path beside its peer, each in a process of its own. docs/speed.md explains the rows."""

import fnmatch
import importlib
import multiprocessing
import os
import platform
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from speed.inputs import Inputs, Stopwatch, prepare_inputs

ENCODERS, FUSIONS = ("tcn", "lstm", "itransformer"), ("film", "concat", "gmu")
RANKERS = [f"{fusion}_{encoder}" for encoder in ENCODERS for fusion in FUSIONS]
FACTOR_MODELS = ["rsap_dfm", "factorvae"]


class Row(NamedTuple):
    """`path` names two functions, PATH_ours and PATH_peer. Their answers may differ by `tolerance` on average."""

    path: str
    target: float | None
    tolerance: float = 1e-4
    options: tuple[str, ...] = ()


ROWS = {
    "convert": Row("commands.convert", 1 / 3),
    "convert_tenfold": Row("commands.tenfold", 1 / 3),
    "append": Row("commands.append", None),
    **{
        f"alpha158_{peer}_{threads}": Row("expressions.alpha158", 2, options=(peer, threads))
        for peer in ("qweave", "kunquant")
        for threads in ("1", "2")
    },
    "factor": Row("factors.factor", 2, 1e-5),
    "factor_alpha158": Row("factors.library", None),
    # Qlib's rolling windows count suspended days, and its ranks run from 1/n.
    "film_dataset": Row("data.film", 8, tolerance=0.01),
    "alpha360": Row("data.alpha360", 15),
    "alpha360_market": Row("training.whole_market", None),
    # bf16 keeps about three digits.
    **{f"cpu_{m}": Row("training.epoch", 3 if "tcn" in m else 2, 5e-3, (m, "cpu")) for m in RANKERS + FACTOR_MODELS},
    **{
        f"gpu_{m}": Row("training.epoch", 10 if m in RANKERS else 4, 5e-3, (m, "cuda")) for m in RANKERS + FACTOR_MODELS
    },
    "gpu_fit": Row("training.fit", None, options=("film_tcn", "cuda")),
    "scoring": Row("training.scoring", 3, 5e-3),
    # Qlib's exchange cannot part with a delisted stock.
    "backtest": Row("trading.backtest", 3, 1e-3),
    "index_weights": Row("risk.index_weights", None),
    "risk_model": Row("risk.model", 2, 1e-3),
    "risk_history": Row("risk.history", None),
    "rebalance": Row("trading.rebalance", 10, 1e-6),
    "predict": Row("production.predict", None),
    "monitor": Row("production.monitor", None),
    "help": Row("commands.help", None),
}


class Timing(NamedTuple):
    seconds: float
    peak_gib: float
    answer: Any


def _measure(path: str, inputs: Inputs, options: tuple[str, ...]) -> Timing:
    module, function = path.split(".")
    watch = Stopwatch()
    answer = getattr(importlib.import_module(f"speed.{module}"), function)(inputs, watch, *options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (30 if sys.platform == "darwin" else 20))
    return Timing(watch.seconds, peak, answer)


def _run_in_subprocess(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def _get_gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _run_row(row: Row, inputs: Inputs) -> tuple[str, bool]:
    """Return the row's figures as text, and whether both sides gave the same answer."""
    ours = _run_in_subprocess(_measure, f"{row.path}_ours", inputs, row.options)
    text = f"{ours.seconds:8.2f} {ours.peak_gib:5.2f}"
    if row.target is None:
        return text, True
    peer = _run_in_subprocess(_measure, f"{row.path}_peer", inputs, row.options)
    difference = np.abs(np.nan_to_num(ours.answer) - np.nan_to_num(peer.answer)).mean()
    agree = difference <= row.tolerance
    text += f" {peer.seconds:8.2f} {peer.peak_gib:5.2f} {peer.seconds / ours.seconds:6.2f}x {row.target:6.2f}x"
    return f"{text} {difference:10.1e}{'' if agree else '  ANSWERS DIFFER'}", agree


def main(
    rows: Annotated[list[str] | None, typer.Argument(help="Names or patterns, such as 'cpu_*'. Default: all.")] = None,
    market: Annotated[Path | None, typer.Option(help="BaoStock CSV files, one a stock. Default: simulated.")] = None,
    qlib_data: Annotated[
        Path | None, typer.Option(help="A Qlib directory for alpha360. Default: the market's.")
    ] = None,
    every: Annotated[list[int] | None, typer.Option(min=1, help="Use every Nth stock. Default: 10, then 1.")] = None,
    days: Annotated[int | None, typer.Option(min=1, help="Most days in an epoch. Default: all.")] = None,
    work: Annotated[Path | None, typer.Option(help="Keep the converted inputs here, for the next call.")] = None,
) -> None:
    if unmatched := [pattern for pattern in rows or () if not fnmatch.filter(ROWS, pattern)]:
        raise typer.BadParameter(f"No row matches {unmatched[0]}. The rows are {', '.join(ROWS)}.")
    selected_rows = [name for name in ROWS if any(fnmatch.fnmatch(name, pattern) for pattern in rows or ["*"])]
    gpu, all_agree = _run_in_subprocess(_get_gpu_name), True
    print(f"{platform.machine()}, {os.cpu_count()} cores, {gpu or 'no GPU, so the gpu rows are left out'}")
    print(f"{'row':28} stocks   ours s   GiB   peer s   GiB   ratio  target difference")
    with tempfile.TemporaryDirectory() as scratch:
        for step in every or [10, 1]:
            inputs = _run_in_subprocess(
                prepare_inputs, (work or Path(scratch)).resolve(), market, qlib_data, step, days
            )
            for name in (name for name in selected_rows if gpu or not name.startswith("gpu_")):
                text, agree = _run_row(ROWS[name], inputs)
                print(f"{name:28} {f'1/{step}':>6} {text}", flush=True)
                all_agree &= agree
    raise typer.Exit(not all_agree)


if __name__ == "__main__":
    typer.run(main)
