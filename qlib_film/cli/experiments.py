"""Commands that copy and run workflows."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qlib_film.cli.arguments import RecorderUri, split_names
from qlib_film.defaults import RECORDER_URI
from qlib_film.errors import format_names
from qlib_film.experiments import DEFAULT_FOLDS, DEFAULT_TRIALS

app = typer.Typer()


@app.command()
def init(directory: Annotated[Path, Argument(help="Where to put workflows/ and handlers/.")] = Path()) -> None:
    """Copy the shipped workflows into a directory. Your own files are never replaced."""
    from qlib_film.templates import copy_workflows

    written, skipped = copy_workflows(directory.expanduser())
    print(f"Copied {len(written)} files. Next: qrun {directory / 'workflows/film_tcn_csi_all.yaml'}")
    if skipped:
        print(f"Kept your own versions of {format_names(skipped)}")


@app.command()
def compare(
    workflows: Annotated[list[Path], Argument(help="Workflow files, ours or Qlib's.")],
    out: Annotated[Path, Option(help="The directory for results.csv, report.html and logs.")],
    seeds: Annotated[list[str] | None, Option(metavar="42,123", help="Replace each workflow's seeds.")] = None,
    grid: Annotated[
        list[str] | None, Option("--set", metavar="OPTION=A,B", help="Run each value. Repeat for a grid.")
    ] = None,
    rolling: Annotated[int | None, Option(min=1, metavar="MONTHS", help="Refit this often in the test period.")] = None,
    sliding: Annotated[bool, Option("--sliding", help="With --rolling, keep the training period's length.")] = False,
    train_to_start: Annotated[
        bool, Option("--train-to-start", help="With --rolling, train each window right up to its start.")
    ] = False,
    search: Annotated[
        list[str] | None,
        Option(metavar="OPTION=LOW..HIGH", help="Search a range (add :log), or A,B, on validation folds. Repeatable."),
    ] = None,
    trials: Annotated[int, Option(min=1, help="With --search, the total number of trials.")] = DEFAULT_TRIALS,
    folds: Annotated[int, Option(min=1, help="With --search, the number of validation folds.")] = DEFAULT_FOLDS,
    jobs: Annotated[int, Option(min=1, help="Concurrent runs, trials or windows on this machine.")] = 1,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to run on.")] = None,
    recorder: RecorderUri = RECORDER_URI,
) -> None:
    """Run workflows, reusing finished runs, and report on them together."""
    from qlib_film.experiments.compare import compare

    comparison = compare(
        workflows,
        out,
        seeds=split_names(seeds),
        grid=grid or [],
        rolling=rolling,
        sliding=sliding,
        train_to_start=train_to_start,
        search=search or [],
        trials=trials,
        folds=folds,
        jobs=jobs,
        cluster=cluster,
        recorder=recorder,
    )
    print(comparison)
    raise typer.Exit(1 if comparison.failures else 0)
