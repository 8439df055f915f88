"""Commands that write reports."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qlib_film.cli.arguments import DATE_FORMATS, RecorderUri
from qlib_film.defaults import QLIB_DIRECTORY, RECORDER_URI
from qlib_film.errors import InputError

app = typer.Typer()


@app.command()
def report(
    runs: Annotated[
        list[str] | None, Argument(help="Run ids, run names or experiments. Default: each experiment's latest.")
    ] = None,
    out: Annotated[Path, Option(help="An HTML file, or a directory to put report.html in.")] = Path("report.html"),
    recorder: RecorderUri = RECORDER_URI,
) -> None:
    """Write one page on recorded runs."""
    from qlib_film.experiments.run_store import report

    print(f"Report: {report(runs or [], out, recorder=recorder)}")


# An expression may start with a minus sign.
@app.command(context_settings={"ignore_unknown_options": True})
def factor(
    expressions: Annotated[
        list[str],
        Argument(help="Expressions in single quotes, NAME=EXPRESSION, built-in names, or libraries such as alpha158."),
    ],
    out: Annotated[Path, Option(help="The directory for factors.csv and report.html.")] = Path("factors"),
    data: Annotated[Path, Option(envvar="QLIB_DATA", help="A Qlib directory.")] = Path(QLIB_DIRECTORY),
    pool: Annotated[str, Option(help="The stocks to rank.")] = "csi_all",
    start: Annotated[
        datetime | None, Option(formats=DATE_FORMATS, help="The first signal day. Default: 2010-01-01.")
    ] = None,
    end: Annotated[
        datetime | None,
        Option(formats=DATE_FORMATS, help="The last day used. Default: 2019-12-31, before the test period."),
    ] = None,
    horizon: Annotated[int, Option(min=1, help="Trading days held, from the next close.")] = 5,
    control: Annotated[
        list[str] | None, Option(help="A factor or library to regress out; may be repeated. Default: 15 built-ins.")
    ] = None,
) -> None:
    """Analyse factors one by one: IC, quantile returns, turnover, and what each adds to the built-in factors."""
    if unknown_options := [text for text in expressions if text.startswith("--")]:
        raise InputError(f"No such option: {unknown_options[0]}. See `qlib-film factor --help`.")
    from qlib_film.analysis.factors import analyse_factors
    from qlib_film.report.factor_report import format_factor_summary, write_factor_report

    out = out.expanduser()
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file; expected a directory.")
    dates = {"start": start and start.date(), "end": end and end.date()}
    analysis = analyse_factors(expressions, data, pool=pool, **dates, horizon=horizon, controls=control)
    print(format_factor_summary(analysis))
    for path in write_factor_report(analysis, out):
        print(f"Wrote {path}")
