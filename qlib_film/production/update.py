"""Fetch what is new from BaoStock, and append it to the Qlib directory."""

from contextlib import suppress
from pathlib import Path

from qlib_film.data.convert import convert
from qlib_film.data.publish import require_replaceable
from qlib_film.data.state import HistoryConflict
from qlib_film.data.store import is_last_converted_to, read_settings
from qlib_film.data.summary import Summary
from qlib_film.download.session import Connection, DownloadResult, IncompleteDownload, download
from qlib_film.errors import InputError


def update(
    store: Path | str, to: Path | str, *, reports: bool = True, connection: Connection | None = None
) -> tuple[DownloadResult, Summary]:
    """If a few requests fail, the rest is converted and InputError then names them."""
    root, target = Path(store).expanduser(), Path(to).expanduser()
    if not read_settings(root).get("pool"):
        raise InputError(f"Nothing has been downloaded into {root}. Run `qlib-film download {root}` first.")
    require_replaceable(target)
    failure = None
    try:
        result = download(root, reports=reports, connection=connection)
    except IncompleteDownload as error:
        result, failure = error.result, error
    if not result.last_day:
        raise InputError(f"{failure or result} The Qlib directory is unchanged.")
    summary = _convert_store(root, target)
    if failure:
        raise InputError(f"{failure} {target} holds the rest, to {summary.days[-1]}.")
    return result, summary


def _convert_store(store: Path, target: Path) -> Summary:
    if is_last_converted_to(store, target):
        with suppress(HistoryConflict):
            return convert(store, target, append=True)
    return convert(store, target)
