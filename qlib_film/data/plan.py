"""What a conversion will write: the merged tables, the calendar and the fields. Planning writes nothing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from qlib_film.data import side_tables
from qlib_film.data.adjust import DERIVED_FIELDS
from qlib_film.data.calendar import build_calendar
from qlib_film.data.renames import find_renames
from qlib_film.data.reports import build_report_timeline, drop_superseded_reports
from qlib_film.data.side_tables import FIELD_PREFIX
from qlib_film.data.source import Source
from qlib_film.data.state import load_states, make_states
from qlib_film.data.tables import COPIED_FIELDS, REPORTS
from qlib_film.data.timelines import Timeline, build_industry_timeline
from qlib_film.data.user_fields import FieldTiming, build_user_timeline, choose_timing
from qlib_film.errors import InputError
from qlib_film.market.codes import decode_code, encode_code, is_a_share, is_index
from qlib_film.market.reader import QlibDataReader


class ConversionPlan:
    """`base` is the version that is appended to; without one, each `old_` attribute is empty."""

    def __init__(
        self, source: Source, previous: QlibDataReader | None, *, append: bool, lag: int | None, max_age: int | None
    ) -> None:
        self.source, self.quality_log = source, source.quality_log
        self.base = base = previous if append else None
        self.old_manifest: dict[str, Any] = base.manifest if base else {}
        self.old_days = base.days if base else np.array([], "datetime64[D]")
        self.old_states = load_states(base.root) if base else make_states(np.array([], np.int32))
        self.old_fields = [name for key in ("fields", "empty_fields") for name in self.old_manifest.get(key, ())]

        # Users' fields outlive a full conversion too.
        old_tables = side_tables.load_tables(previous.root, user_fields_only=not append) if previous else {}
        new_tables = side_tables.collect_tables(source)
        if not (new_tables or source.bars.column_names or source.is_store):
            raise InputError(f"{source.root} holds nothing to append. {'. '.join(self.quality_log.format_lines())}")
        self.tables, self.changes = side_tables.merge_tables(old_tables, new_tables)
        self.calendar = build_calendar(source.bars, self.tables.get("calendar"), self.old_days, self.old_states["code"])
        self.renamed = {encode_code(old): encode_code(new) for old, new in self.old_manifest.get("renamed", {}).items()}
        if "openings" in self.changes:
            openings = self.tables["openings"], old_tables.get("openings")
            self.renamed |= find_renames(source.bars, *openings, self.quality_log)

        stored_timings = previous.manifest.get("user_fields", {}) if previous else {}
        self.timings: dict[str, FieldTiming] = {}
        for table in sorted(name for name in self.tables if name.startswith(FIELD_PREFIX)):
            name = table.removeprefix(FIELD_PREFIX)
            stored = stored_timings.get(name) and FieldTiming(*map(stored_timings[name].get, FieldTiming._fields))
            options = (lag, max_age) if table in new_tables else (None, None)
            self.timings[name] = choose_timing(self.tables[table], stored, *options)
            if self.timings[name] != stored:
                self.changes[table] = self.tables[table]

        self.timelines = dict(self._build_timelines())
        known_fields = {*self.old_fields, *source.bars.column_names}
        self.bar_fields = list(dict.fromkeys([*DERIVED_FIELDS, *(f for f in COPIED_FIELDS if f in known_fields)]))
        self.fields = [*self.bar_fields, *(name for timeline in self.timelines.values() for name in timeline.fields)]
        if base and (removed := sorted(set(self.old_fields) - set(self.fields))):
            raise InputError(f"The stored table of the field {removed[0]} is missing. Convert with --overwrite.")

    def is_converted(self, code_id: int) -> bool:
        code = decode_code(code_id)
        return (is_a_share(code) or is_index(code)) and code_id not in self.renamed

    def _select_reports(self, table: str) -> pl.DataFrame:
        """In an append, a stock that is up to date and has no new report needs only its recent ones."""
        rows = self.tables[table]
        if not self.base or self.changes.get(table) is rows:
            return rows
        is_current = self.old_states["last_row_day"] == len(self.old_days) - 1
        changed = self.changes.get(table, rows[:0])["code"].replace(self.renamed).to_numpy()
        return drop_superseded_reports(
            rows, np.setdiff1d(self.old_states["code"][is_current], changed), self.old_days[-1]
        )

    def _build_timelines(self) -> Iterator[tuple[str, Timeline]]:
        """Yield each table's name and timeline."""
        context = self.renamed, self.calendar.days
        for table in (table for table in REPORTS if table.name in self.tables):
            yield table.name, build_report_timeline(self._select_reports(table.name), table, *context)
        if "industry" in self.tables:
            yield "industry", build_industry_timeline(self.tables["industry"], *context)
        for name, timing in self.timings.items():
            yield FIELD_PREFIX + name, build_user_timeline(name, self.tables[FIELD_PREFIX + name], timing, *context)
