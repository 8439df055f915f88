"""The inputs of the benchmark rows. Nothing heavy is imported here, so the parent process stays small."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FILM_SEGMENTS = {
    "train": ("2010-01-01", "2017-12-31"),
    "valid": ("2018-01-01", "2019-12-31"),
    "test": ("2020-01-01", "2021-12-31"),
}
ALPHA360_SEGMENTS = {
    "train": ("2008-01-01", "2014-12-31"),
    "valid": ("2015-01-01", "2016-12-31"),
    "test": ("2017-01-01", "2020-08-01"),
}


@dataclass(frozen=True)
class Inputs:
    """The first two directories hold every `every`th stock of the market; `standard_directory` is for Alpha360."""

    source_directory: Path
    qlib_directory: Path
    standard_directory: Path
    every: int
    days: int | None


class Stopwatch:
    """Adds up the time spent inside `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()


def get_handler_dates(segments: dict[str, tuple[str, str]]) -> dict[str, Any]:
    return {"start_time": segments["train"][0], "end_time": segments["test"][1]}


def init_qlib(directory: Path) -> None:
    import qlib

    qlib.init(provider_uri=str(directory), logging_level=logging.ERROR)


def prepare_inputs(work: Path, market: Path | None, standard: Path | None, every: int, days: int | None) -> Inputs:
    from qlib_film.data.convert import convert
    from qlib_film.data.simulate import simulate
    from qlib_film.market.codes import find_code_in_file_name, is_a_share

    if not market:
        market = work / "simulated"
        if not market.exists():
            simulate(stocks=300, first_year=2007, last_year=2021).write(market)
    files, directory = work / f"files{every}", work / f"qlib{every}"
    if not directory.exists():
        paths = sorted(path for path in market.resolve().rglob("*") if path.is_file())
        stocks = [path for path in paths if is_a_share(find_code_in_file_name(path.name) or "")]
        for path in set(paths) - set(stocks) | set(stocks[::every]):
            link = files / path.relative_to(market.resolve())
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(path)
        convert(files, directory)
    return Inputs(files, directory, standard or directory, every, days)
