"""Progress and notices, on standard error."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

# Messages quote users' file names, which must never be read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_info(message: str) -> None:
    console.print(message)


def make_progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    return Progress(*columns, TimeRemainingColumn(elapsed_when_finished=True), console=console, refresh_per_second=2)


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    with make_progress_bar() as bar:
        yield from bar.track(items, total=total, description=description)
