"""Values that hold from one day until they are replaced or expire: reports, industries, names and users' fields."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from qlib_film.data.bar_buffer import DATE_COUNT
from qlib_film.data.units import Columns


@dataclass(frozen=True)
class Timeline:
    """A key combines a code id with a calendar index. `values` is (fields, rows + 1), and its last column is NaN."""

    fields: list[str]
    start_keys: np.ndarray
    stop_keys: np.ndarray
    values: np.ndarray

    def look_up(self, code_ids: np.ndarray, days: np.ndarray) -> Columns:
        keys = code_ids.astype(np.int64) * DATE_COUNT + days
        rows = np.searchsorted(self.start_keys, keys, side="right") - 1
        rows[keys >= self.stop_keys[rows]] = -1
        return dict(zip(self.fields, self.values.take(rows, axis=1), strict=True))


def make_timeline(
    rows: pl.DataFrame, fields: list[str], starts: np.ndarray, stops: np.ndarray | None = None
) -> Timeline:
    """`rows` are sorted by code and date; each is visible from calendar index `starts` until before `stops`."""
    code_keys = rows["code"].to_numpy().astype(np.int64) * DATE_COUNT
    values = np.full((len(fields), rows.height + 1), np.nan, np.float32)
    values[:, :-1] = rows.select(pl.col(fields).cast(pl.Float32)).to_numpy().T
    stop_keys = code_keys + (DATE_COUNT if stops is None else stops.clip(0, DATE_COUNT))
    return Timeline(fields, code_keys + starts.clip(0, DATE_COUNT - 1), np.append(stop_keys, 0), values)


def find_days_after(days: np.ndarray, dates: pl.Series) -> np.ndarray:
    """The calendar index of the first trading day after each date."""
    return np.searchsorted(days, dates.to_numpy(), side="right")


def apply_renames(rows: pl.DataFrame, renamed: dict[int, int], key: list[str]) -> pl.DataFrame:
    """Move rows to the new code and sort by code and `key`. Of a row under both codes, the new code's is kept."""
    is_old = pl.col("code").is_in(list(renamed))
    if not rows.select(is_old.any()).item():
        return rows.sort("code", *key)
    rows = rows.sort(is_old, maintain_order=True).with_columns(pl.col("code").replace(renamed))
    return rows.unique(["code", *key], keep="first").sort("code", *key)


def list_industries(rows: pl.DataFrame | None) -> list[str]:
    """In order of first appearance, so that a later snapshot changes no earlier number."""
    return (
        [] if rows is None else rows.sort("update_date", "industry")["industry"].unique(maintain_order=True).to_list()
    )


def build_industry_timeline(rows: pl.DataFrame, renamed: dict[int, int], days: np.ndarray) -> Timeline:
    """Each stock's index in `list_industries`, from the day after each snapshot."""
    numbers = pl.col("industry").cast(pl.Enum(list_industries(rows))).to_physical()
    rows = apply_renames(rows.with_columns(numbers), renamed, ["update_date"])
    return make_timeline(rows, ["industry"], find_days_after(days, rows["update_date"]))


def build_st_timeline(names: pl.DataFrame, renamed: dict[int, int], days: np.ndarray) -> Timeline:
    """`is_st` from a history of names, each of which holds from its start date."""
    is_st = pl.col("name").str.normalize("NFKC").str.to_uppercase().str.contains(r"^[SG]?\*?\s*ST")
    rows = apply_renames(names.with_columns(is_st=is_st), renamed, ["start"])
    return make_timeline(rows, ["is_st"], np.searchsorted(days, rows["start"].to_numpy()))
