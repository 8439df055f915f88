"""Commands that fetch, convert and check data."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qlib_film.cli.arguments import DATE_FORMATS, split_names
from qlib_film.defaults import DAILY_BUDGET, FIELD_LAG, QLIB_DIRECTORY, STORE_DIRECTORY, TIMEOUT_SECONDS

app = typer.Typer()

Target = Annotated[Path, Option("--to", envvar="QLIB_DATA", help="The Qlib directory to write.")]
StoreDirectory = Annotated[Path, Argument(envvar="QLIB_FILM_STORE", help="The raw store.")]
Budget = Annotated[int, Option(help="Most requests in any 24 hours.")]
Timeout = Annotated[float, Option(min=0.01, help="Seconds to wait for one reply.")]
Server = Annotated[str | None, Option(envvar="BAOSTOCK_SERVER", help="HOST:PORT to use in place of BaoStock's own.")]


@app.command()
def simulate(
    out: Annotated[Path, Argument(help="A new directory.")],
    stocks: int = 120,
    first_year: int = 2009,
    last_year: int = 2021,
    seed: int = 0,
) -> None:
    """Write a small simulated market in BaoStock's layout."""
    from qlib_film.data.simulate import simulate

    simulate(stocks=stocks, first_year=first_year, last_year=last_year, seed=seed).write(out.expanduser())
    print(f"Wrote {stocks} simulated stocks, {first_year} to {last_year}, to {out}. This is not real market data.")


@app.command()
def convert(
    source: Annotated[Path, Argument(help="A raw store, or a directory of saved files; searched recursively.")],
    to: Target = Path(QLIB_DIRECTORY),
    adjustflag: Annotated[int | None, Option(min=1, max=3, help="For bars saved without that column.")] = None,
    append: Annotated[bool, Option("--append", help="Add the files' days and tables to the directory.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the directory even if data is lost.")] = False,
    lag: Annotated[
        int | None, Option(min=0, help=f"Trading days until a value of your own fields shows. Default: {FIELD_LAG}.")
    ] = None,
    max_age: Annotated[
        int | None, Option(min=1, help="Trading days for which such a value shows. Default: by the rows' spacing.")
    ] = None,
) -> None:
    """Convert bars, reports, index lists and your own tables to a Qlib directory."""
    from qlib_film.data.convert import convert

    print(convert(source, to, adjustflag=adjustflag, append=append, overwrite=overwrite, lag=lag, max_age=max_age))


@app.command()
def download(
    store: StoreDirectory = Path(STORE_DIRECTORY),
    pool: Annotated[list[str] | None, Option(help="all (the default), csi300, csi500, sse50 or stock codes.")] = None,
    start: Annotated[datetime | None, Option(formats=DATE_FORMATS, metavar="DATE", help="Default: 2007-01-01.")] = None,
    end: Annotated[
        datetime | None, Option(formats=DATE_FORMATS, metavar="DATE", help="Default: the latest day.")
    ] = None,
    tables: Annotated[
        list[str] | None, Option(help="Besides profit: growth, operation, balance, cash_flow, dupont. Or none.")
    ] = None,
    plan: Annotated[bool, Option("--plan", help="Show the plan and its cost, and stop.")] = False,
    budget: Budget = DAILY_BUDGET,
    timeout: Timeout = TIMEOUT_SECONDS,
    server: Server = None,
) -> None:
    """Fetch data from BaoStock into a raw store. Run it again to resume."""
    from qlib_film.download.session import Connection, download

    result = download(
        store,
        pool=split_names(pool),
        start=start.date() if start else None,
        end=end.date() if end else None,
        tables=split_names(tables),
        plan_only=plan,
        connection=Connection(budget, timeout, server),
    )
    if not plan or result.stopped:
        print(result, *([f"Next: qlib-film convert {store}"] if result.last_day else []), sep="\n")


@app.command()
def update(
    store: StoreDirectory = Path(STORE_DIRECTORY),
    to: Target = Path(QLIB_DIRECTORY),
    reports: Annotated[bool, Option(help="Ask for reports that are still to come, one request each.")] = True,
    budget: Budget = DAILY_BUDGET,
    timeout: Timeout = TIMEOUT_SECONDS,
    server: Server = None,
) -> None:
    """Fetch what is new, and bring the Qlib directory up to date."""
    from qlib_film.download.session import Connection
    from qlib_film.production.update import update

    print(*update(store, to, reports=reports, connection=Connection(budget, timeout, server)), sep="\n")


@app.command()
def check(
    directory: Annotated[Path, Argument(envvar="QLIB_DATA", help="A Qlib directory.")] = Path(QLIB_DIRECTORY),
) -> None:
    """Report gaps, stale dates, impossible bars, jumps and report coverage."""
    from qlib_film.data.check import check_directory

    print(check_directory(directory))
