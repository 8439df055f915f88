"""Argument types and parsers that several commands share."""

from typing import Annotated

from typer import Option

DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d", "%Y/%m/%d"]
RecorderUri = Annotated[str, Option("--recorder", help="The MLflow store that holds the runs.")]


def split_names(values: list[str] | None) -> list[str] | None:
    """An option may be repeated, or hold several names with commas."""
    return [name.strip() for value in values for name in value.split(",") if name.strip()] if values else None
