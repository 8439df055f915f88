"""Convert saved files or a raw store to a Qlib directory."""

from contextlib import closing
from pathlib import Path

from qlib_film.data import preserve
from qlib_film.data.bar_buffer import BarBuffer
from qlib_film.data.builder import build_directory
from qlib_film.data.plan import ConversionPlan
from qlib_film.data.publish import Transaction, open_transaction
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.source import Source, list_files
from qlib_film.data.state import HistoryConflict
from qlib_film.data.store import ConversionRecord, read_settings
from qlib_film.data.summary import Summary
from qlib_film.errors import InputError, format_names
from qlib_film.market.reader import QlibDataReader


def convert(
    source: Path | str,
    to: Path | str,
    *,
    adjustflag: int | None = None,
    append: bool = False,
    overwrite: bool = False,
    lag: int | None = None,
    max_age: int | None = None,
) -> Summary:
    """Convert every table under `source` to the Qlib directory `to`.

    `append` adds the files' days and tables to an existing directory; `overwrite` replaces one even if data is lost.
    `adjustflag` applies to bars without that column. `lag` and `max_age`, in trading days, apply to users' fields.
    """
    root, target = Path(source).expanduser(), Path(to).expanduser().resolve()
    if root.resolve().is_relative_to(target):
        raise InputError(f"{root} lies in {target}, which the converter replaces. Choose another --to.")
    if append and overwrite:
        raise InputError("--append and --overwrite exclude each other. Pass one of them.")
    if (lag or 0) < 0 or (max_age is not None and max_age < 1):
        raise InputError(f"Expected lag >= 0 and max_age >= 1, got lag={lag} and max_age={max_age}.")
    files = list_files(root)
    record = ConversionRecord(root, files) if read_settings(root) else None
    with open_transaction(target) as transaction, closing(BarBuffer(target.parent)) as buffer:
        previous = transaction.previous
        _check_target(transaction, append, overwrite)
        changed_files = record.list_changed_files(target) if append and record else None
        parsed = Source(root, buffer, adjustflag, DataQualityLog())
        _read_source(parsed, files if changed_files is None else changed_files, append)
        plan = ConversionPlan(parsed, previous, append=append, lag=lag, max_age=max_age)
        if previous and not (append or overwrite):
            preserve.require_all_days(previous, plan.calendar.days)
        summary = build_directory(plan, transaction, verify_overlap=changed_files is None)
        if previous and not append:
            new = QlibDataReader(transaction.root)
            if not overwrite:
                preserve.require_all_data(previous, new)
            preserve.copy_additions(previous, new)
        transaction.publish()
        if record:
            record.save(target)
    return summary


def _check_target(transaction: Transaction, append: bool, overwrite: bool) -> None:
    previous = transaction.previous
    if append and not previous:
        raise InputError(f"{transaction.target} holds no data to append to. Convert without --append first.")
    if previous and not overwrite:
        preserve.require_no_links(previous)
        preserve.require_unedited_lists(previous)
    if append and previous and "day_checksums" not in previous.manifest:
        raise HistoryConflict(
            f"{previous.root} was written by an earlier release, which kept no state to continue from"
        )


def _read_source(source: Source, files: list[Path], append: bool) -> None:
    source.read(files)
    if append or "has_prices" in source.bars.column_names:
        return
    # Qlib's documentation keeps CSV files in .qlib; beside visible bars, a hidden directory is a backup.
    visible = set(files)
    source.read([path for path in list_files(source.root, include_hidden=True) if path not in visible])
    if "has_prices" not in source.bars.column_names:
        raise InputError(
            f"No daily bars in {source.root} (files seen: {format_names(path.name for path in source.files)}). "
            "Expected CSV, Parquet or Excel files with date, open, high, low and close columns. To add other tables "
            "to an existing directory, pass --append."
        )
