"""Lose nothing when a Qlib directory is replaced: neither converted data nor what the user added."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np

from qlib_film.data.pools import MARKET_POOLS
from qlib_film.data.series import read_series, serialise_series
from qlib_film.data.user_fields import USER_FIELDS_DIRECTORY
from qlib_film.errors import InputError, format_names
from qlib_film.market.reader import MANIFEST, SERIES_SUFFIX, STATE_DIRECTORY, WEIGHTS_DIRECTORY, QlibDataReader

# A late report or a corrected member list may remove a few values without any data being lost.
_MIN_VALUE_SHARE, _MIN_MEMBER_SHARE = 0.99, 0.9
_CODES_PER_READ = 500


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def make_collision_error(path: Path | str) -> InputError:
    return InputError(f"You added {path}, which the converter would now overwrite. Rename it.")


def require_no_links(previous: QlibDataReader) -> None:
    """The converter would replace a symbolic link among its own directories, or write through it."""
    codes = {code.lower() for key in ("stocks", "indices") for code in previous.manifest[key]}
    links = [path for name in ("calendars", "instruments", "features") if (path := previous.root / name).is_symlink()]
    links += [Path(e) for e in os.scandir(previous.root / "features") if e.is_symlink() and e.name in codes]
    if links:
        raise InputError(
            f"{links[0]} is a symbolic link to data that the converter writes. Replace it with the directory itself, "
            "or convert with --overwrite to drop the link."
        )


def require_unedited_lists(previous: QlibDataReader) -> None:
    root, manifest = previous.root, previous.manifest
    if "digests" in manifest:
        digests = {root / name: digest for name, digest in manifest["digests"].items()}
        edited = [path for path in digests if path.exists() and compute_digest(path.read_bytes()) != digests[path]]
    else:
        # Format 1 has no digests. It wrote the pools together, just before the manifest.
        paths = (root / "instruments" / f"{name}.txt" for name in manifest["pools"])
        times = {path: path.stat().st_mtime for path in paths if path.exists()}
        written = max((root / MANIFEST).stat().st_mtime, min(times.values(), default=0)) + 0.1
        stocks = set(manifest["stocks"])
        edited = [
            path for path, time in times.items() if time > written or previous.read_pool(path.stem).keys() - stocks
        ]
    if edited:
        raise InputError(
            f"{edited[0]} was edited, and the converter would discard the edit. Rename the file, for example to "
            f"my_{edited[0].name}, which keeps it; or convert with --overwrite."
        )


def _raise_data_loss(previous: QlibDataReader, lost: list[str]) -> None:
    if lost:
        raise InputError(
            f"{previous.root} holds data that the source lacks ({format_names(lost)}), so it is left alone. "
            "`qlib-film convert` adds days with --append, and replaces the directory with --overwrite."
        )


def require_all_days(previous: QlibDataReader, days: np.ndarray) -> None:
    """A check that needs no series, made before they are written."""
    lost = previous.days[(previous.days < days[0]) | (previous.days > days[-1])]
    _raise_data_loss(previous, [f"{len(lost):,} days between {lost[0]} and {lost[-1]}"] if len(lost) else [])


def require_all_data(previous: QlibDataReader, new: QlibDataReader) -> None:
    old_facts, new_facts = previous.manifest, new.manifest
    codes = sorted({*old_facts["stocks"], *old_facts["indices"]} - new_facts["renamed"].keys())
    lost = []
    for start in range(0, len(codes), _CODES_PER_READ):
        batch = codes[start : start + _CODES_PER_READ]
        old_counts, new_counts = (
            np.isfinite(reader.read_many(batch, "close", 0, len(reader.days))).sum(axis=1) for reader in (previous, new)
        )
        lost += [f"bars of {code}" for code, is_lost in zip(batch, new_counts < old_counts, strict=True) if is_lost]
    for name in old_facts["fields"]:
        old_count = old_facts.get("value_counts", {}).get(name, 1)
        if not lost and new_facts["value_counts"].get(name, 0) < _MIN_VALUE_SHARE * old_count:
            lost.append(f"values of the field {name}")
    for name in sorted(set(old_facts["pools"]) & set(previous.list_pools()) - set(MARKET_POOLS)):
        if name not in new_facts["pools"] or _count_members(new, name) < _MIN_MEMBER_SHARE * _count_members(
            previous, name
        ):
            lost.append(f"members of the pool {name}")
    weight_files = [name for name in old_facts.get("digests", ()) if name.startswith(WEIGHTS_DIRECTORY)]
    _raise_data_loss(previous, lost + [name for name in weight_files if name not in new_facts["digests"]])


def _count_members(reader: QlibDataReader, pool: str) -> int:
    return sum(last - first + 1 for spans in reader.read_pool(pool).values() for first, last in spans)


def copy_additions(previous: QlibDataReader, new: QlibDataReader) -> None:
    """Copy the pools, series and other files that the converter did not write, moving series to the new calendar."""
    facts = previous.manifest
    series_names = {field + SERIES_SUFFIX for field in facts["fields"] + facts["empty_fields"]}
    own_names = {f"features/{code.lower()}": series_names for code in facts["stocks"] + facts["indices"]}
    own_names |= {
        ".": {MANIFEST, STATE_DIRECTORY},
        "calendars": {"day.txt", "day_future.txt"},
        "instruments": {f"{pool}.txt" for pool in facts["pools"]},
        WEIGHTS_DIRECTORY: {Path(name).name for name in facts.get("digests", ())},
        USER_FIELDS_DIRECTORY: {f"{name}.parquet" for name in facts.get("user_fields", ())},
    }
    keeps_indices = np.array_equal(previous.days, new.days[: len(previous.days)])
    directories = [Path()]
    while directories:
        directory = directories.pop()
        for entry in os.scandir(previous.root / directory):
            if entry.name in own_names.get(directory.as_posix(), ()):
                continue
            path = directory / entry.name
            # With --overwrite, a link among the converter's own directories is replaced; its additions are kept.
            if entry.is_dir(follow_symlinks=path.as_posix() in (*own_names, "features")):
                directories.append(path)
            else:
                _copy_addition(path, previous, new, keeps_indices or path.parts[0] != "features")


def _copy_addition(path: Path, previous: QlibDataReader, new: QlibDataReader, keeps_indices: bool) -> None:
    source, destination = previous.root / path, new.root / path
    if destination.exists():
        raise make_collision_error(source)
    destination.parent.mkdir(parents=True, exist_ok=True)
    if keeps_indices or not (source.name.endswith(SERIES_SUFFIX) or source.is_dir()):
        shutil.copy2(source, destination, follow_symlinks=False)
        return
    if source.is_symlink():
        raise InputError(
            f"You added the link {source}, and the new calendar would shift the dates of its series. Replace the link "
            "with a copy, which the converter can move to the new calendar."
        )
    first_day, values = read_series(source)
    dates = previous.days[first_day : first_day + len(values)]
    _, old_indices, new_days = np.intersect1d(dates, new.days, return_indices=True)
    if len(new_days):
        moved = np.full(new_days[-1] - new_days[0] + 1, np.nan)
        moved[new_days - new_days[0]] = values[old_indices]
        destination.write_bytes(serialise_series(new_days[0], moved))
