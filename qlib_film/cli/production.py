"""Commands for the daily use of a recorded run."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qlib_film.cli.arguments import DATE_FORMATS, RecorderUri, split_names
from qlib_film.defaults import RECORDER_URI
from qlib_film.errors import InputError, format_names
from qlib_film.production import DEFAULT_MAX_AGE_DAYS, DEFAULT_MODEL_NAME

ALERT_EXIT_STATUS = 3

RunName = Annotated[
    str | None,
    Argument(help="A live model, run id, run name or experiment. Default: the live model, or else the latest run."),
]
Date = Annotated[
    datetime | None, Option(formats=DATE_FORMATS, metavar="DATE", help="Default: the last day of the data.")
]
DataDirectory = Annotated[Path | None, Option(help="A Qlib directory. Default: the one that the run used.")]
AllowIncomplete = Annotated[
    bool, Option("--allow-incomplete", help="Continue although bars or input fields are missing on that day.")
]

app = typer.Typer()


@app.command()
def refit(
    run: RunName = None,
    date: Date = None,
    allow_incomplete: AllowIncomplete = False,
    data: DataDirectory = None,
    recorder: RecorderUri = RECORDER_URI,
) -> None:
    """Fit a run's model again, through the latest labelled day, and record it as EXPERIMENT_refit."""
    from qlib_film.production.refit import refit

    identity = refit(run, date=date, allow_incomplete=allow_incomplete, data=data, recorder=recorder)
    print(f"{identity}\nTo trade it: qlib-film promote {identity.run_id}")


@app.command()
def promote(
    run: Annotated[str | None, Argument(help="A run id, run name or experiment. Default: list the versions.")] = None,
    model_name: Annotated[
        str, Option("--as", metavar="NAME", help="The live model's name: one for each portfolio that you trade.")
    ] = DEFAULT_MODEL_NAME,
    rollback: Annotated[bool, Option("--rollback", help="Return to the version that the live one replaced.")] = False,
    recorder: RecorderUri = RECORDER_URI,
) -> None:
    """Pin the run that predict uses, in MLflow's model registry."""
    from qlib_film.production.promote import list_promotions, promote_run, roll_back_promotion

    if run and rollback:
        raise InputError("Give either RUN or --rollback. To return to a particular run, promote it again.")
    if run:
        promote_run(run, model_name, recorder=recorder)
    elif rollback:
        roll_back_promotion(model_name, recorder=recorder)
    print(f"Versions of {model_name!r}:\n{list_promotions(model_name, recorder=recorder).to_string(index=False)}")


@app.command()
def predict(
    run: RunName = None,
    date: Date = None,
    holdings: Annotated[
        Path | None, Option(help="A file of codes and shares, or a broker's export, for the order list.")
    ] = None,
    cash: Annotated[float | None, Option(min=0, help="Available cash in yuan, for the order list.")] = None,
    topk: Annotated[int | None, Option(min=1, help="Stocks to hold. Default: as in the run's backtest.")] = None,
    rebalance: Annotated[bool, Option("--rebalance", help="Rebalance although none is scheduled.")] = False,
    formats: Annotated[
        list[str] | None,
        Option("--format", metavar="qmt,ptrade,myquant", help="Also write these order files; untested on a terminal."),
    ] = None,
    allow_incomplete: AllowIncomplete = False,
    out: Annotated[Path, Option(help="The output directory: one for each account.")] = Path(),
    data: DataDirectory = None,
    recorder: RecorderUri = RECORDER_URI,
) -> None:
    """Rank the pool with a recorded model, and list the orders for the next trading day."""
    from qlib_film.production.predict import predict

    prediction = predict(
        run,
        date=date,
        holdings=holdings,
        cash=cash,
        topk=topk,
        rebalance=rebalance,
        formats=[name.lower() for name in split_names(formats) or []],
        allow_incomplete=allow_incomplete,
        output_directory=out,
        data=data,
        recorder=recorder,
    )
    print(f"{prediction}\nWrote {format_names(prediction.paths)}")


@app.command()
def monitor(
    model_name: Annotated[str | None, Argument(metavar="[NAME]", help="A live model, if there are several.")] = None,
    date: Date = None,
    max_age: Annotated[
        int, Option(min=1, metavar="DAYS", help="Alert if the model's training data ended longer ago.")
    ] = DEFAULT_MAX_AGE_DAYS,
    out: Annotated[Path, Option(help="An HTML file, or a directory for monitor.html.")] = Path("monitor.html"),
    data: DataDirectory = None,
    recorder: RecorderUri = RECORDER_URI,
) -> None:
    """Compare the live model's logged predictions with its backtest. The exit status is 3 on any alert."""
    from qlib_film.production.monitor import monitor
    from qlib_film.production.monitor_page import write_monitor_page

    result = monitor(model_name, date=date, max_age=max_age, data=data, recorder=recorder)
    print(f"{result}\nReport: {write_monitor_page(result, out)}")
    raise typer.Exit(ALERT_EXIT_STATUS if result.alerts else 0)
