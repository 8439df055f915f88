"""The URI of an MLflow store."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

_SQLITE = "sqlite:///"


def get_database_path(uri: str) -> Path | None:
    """Return the absolute path of a SQLite store, or None for any other store. A bare path means a SQLite file."""
    if uri.startswith("file:") or ("://" in uri and not uri.startswith(_SQLITE)):
        return None
    return Path(uri.removeprefix(_SQLITE)).expanduser().resolve()


def resolve_uri(uri: str) -> str:
    database = get_database_path(uri)
    return f"{_SQLITE}{database}" if database else uri


def lock_store(uri: str) -> AbstractContextManager[Any]:
    """Serialise the creation of a SQLite store's tables, which MLflow does without a transaction."""
    database = get_database_path(uri)
    return FileLock(database.with_name(f".{database.name}.lock")) if database else nullcontext()
