"""The FiLM paper's inputs: ranked price features in windows, ranked fundamentals, and the forward return."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt

from qlib_film.data.tables import get_canonical_name
from qlib_film.errors import InputError, format_names, make_unknown_name_error
from qlib_film.expressions import (
    LIBRARIES,
    check_expressions,
    evaluate_rows,
    get_required_fields,
    is_category,
    is_market_wide,
)
from qlib_film.expressions.libraries import NAMED_EXPRESSIONS
from qlib_film.expressions.libraries.film import FILM_FEATURES, FILM_FUNDAMENTALS
from qlib_film.handlers.base import PanelIndex, PanelOptions
from qlib_film.handlers.labels import read_label_returns, standardise_returns
from qlib_film.handlers.ranking import fill_missing, number_rows_by_day, rank_panel, rank_samples
from qlib_film.handlers.windowed import LabelledPanel, Rows, WindowedHandler
from qlib_film.stats.regression import compute_residuals

if TYPE_CHECKING:
    from qlib_film.panel.samples import Samples

FeatureList = str | list[str | dict[str, str]]
"""An entry is a built-in name, a field, a library, an expression, or {name: expression}."""

_MAX_CATEGORY_COUNT, _ROWS_PER_BLOCK = 1000, 1 << 14
# A standardised return is clipped, and scaled to the standard deviation of a uniform rank.
_RETURN_CLIP, _RANK_STD = 3, 12**-0.5


class FilmOptions(PanelOptions):
    features: FeatureList = Field(default=cast(FeatureList, list(FILM_FEATURES)))
    extra_features: dict[str, str] = Field(default={})
    fundamentals: FeatureList = Field(default=cast(FeatureList, list(FILM_FUNDAMENTALS)))
    unranked: list[str] = Field(default=[])
    horizon: int = Field(20, ge=1, le=1000)
    label_price: Literal["open", "close", "vwap"] | None = None
    learn_horizons: list[PositiveInt] = Field(default=[])
    learn_return_weight: float = Field(0.0, ge=0, le=1)
    learn_requires: str | None = None
    learn_neutralise: list[str] = Field(default=[])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.2.0 ranked the industry and index series too. Its models still receive those ranks."""
        stored = dict(state["__dict__"])
        if "unranked" not in stored:
            for option in ("features", "fundamentals"):
                stored[option] = [{name: "1 * $industry"} if name == "industry" else name for name in stored[option]]
            stored["extra_features"] = {
                name: f"({text}) + 0 * $close" if re.search(r"industry|Mask|ChangeInstrument", text) else text
                for name, text in stored["extra_features"].items()
            }
        super().__setstate__(state | {"__dict__": stored})


@dataclass(frozen=True)
class FilmPanel(LabelledPanel):
    """`context` is (samples, fundamentals), and `context_rows` (stocks, sample days) gives each sample's row in it."""

    context: np.ndarray
    context_rows: np.ndarray


def _list_named_entries(entries: FeatureList) -> list[tuple[str, str]]:
    """Return (name, expression) pairs. A field may have BaoStock's spelling, such as roeAvg."""
    pairs: list[tuple[str, str]] = []
    for entry in [entries] if isinstance(entries, str) else entries:
        if isinstance(entry, dict):
            pairs += entry.items()
        else:
            is_field = entry.isidentifier() and entry not in NAMED_EXPRESSIONS
            name = (get_canonical_name(entry) or entry) if is_field else entry
            pairs.append((name, name))
    return pairs


class FilmHandler(WindowedHandler):
    """Section 3.2 of the FiLM paper. docs/workflows.md lists the options."""

    options_type = FilmOptions
    options: FilmOptions
    fit_end_time: Any = None
    category_count: int | None = None
    """How many industries the samples up to `fit_end_time` have; networks receive one dummy for each."""

    @property
    def label_span(self) -> tuple[int, int]:
        delay = int(self.options.label_price is not None)
        return delay, delay + self.options.horizon

    def _resolve_features(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the expressions of the window and of the context, by name. A library adds its unused names."""
        options = self.options
        lists = [_list_named_entries(options.features), _list_named_entries(options.fundamentals)]
        lists[0] += options.extra_features.items()
        names = [name for pairs in lists for name, text in pairs if text.lower() not in LIBRARIES]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise InputError(f"FilmHandler has the features {format_names(repeated)} twice; expected each name once.")
        window: dict[str, str] = {}
        context: dict[str, str] = {}
        for group, pairs in zip((window, context), lists, strict=True):
            for name, text in pairs:
                if text.lower() in LIBRARIES:
                    group |= {
                        item: item for item in LIBRARIES[text.lower()] if item not in names and item not in window
                    }
                else:
                    group[name] = text
        return window, context

    @property
    def feature_names(self) -> list[str]:
        return list(self._resolve_features()[0])

    @property
    def fundamentals(self) -> list[str]:
        return list(self._resolve_features()[1])

    @property
    def required_fields(self) -> list[str]:
        expressions = [text for group in self._resolve_features() for text in group.values()]
        return list(dict.fromkeys(field for text in expressions for field in get_required_fields(text)))

    def fit_on(self, start: Any, end: Any) -> None:
        if end != self.fit_end_time:
            self.fit_end_time, self.category_count = end, None

    def _resolve_training_inputs(self) -> dict[str, str]:
        """Return the expressions that only the training label needs."""
        window, context = self._resolve_features()
        names = [*self.options.learn_neutralise, *filter(None, [self.options.learn_requires])]
        return {name: window.get(name, name) for name in names if name not in context}

    def _is_category(self, name: str, is_expression: bool) -> bool:
        return is_category(self._resolve_features()[1].get(name, name if is_expression else "0"))

    def _check_data(self, index: PanelIndex) -> None:
        options, (window, context) = self.options, self._resolve_features()
        if not window:
            raise InputError("FilmHandler needs at least one entry in `features` or `extra_features`.")
        if max(options.learn_horizons, default=0) > options.horizon:
            raise InputError("learn_horizons may not exceed horizon, which sets how far segments are purged.")
        for name in set(options.unranked) - window.keys() - context.keys():
            raise make_unknown_name_error("feature in unranked:", name, window | context)
        groups = {"features": window, "fundamentals": context}
        for option, group in (groups | {"learn_neutralise or learn_requires": self._resolve_training_inputs()}).items():
            remedy = f"Convert BaoStock files that have them, or change the handler's {option}."
            check_expressions(index.reader, group, index.codes, remedy)
        if options.label_price:
            index.reader.require_fields([options.label_price], index.codes, "Choose another label_price.")
        for name in (name for name, text in window.items() if is_category(text)):
            raise InputError(f"Feature {name} is a category, which has no series. Move it to `fundamentals`.")

    def _find_ranked(self, expressions: dict[str, str]) -> np.ndarray:
        """Return which features are ranked. The ranks of a market-wide series would all be 0."""
        unranked = self.options.unranked
        return np.array(
            [not (name in unranked or is_market_wide(text) or is_category(text)) for name, text in expressions.items()],
            bool,
        )

    def _build_panel(self, index: PanelIndex) -> FilmPanel:
        options, columns, (window, context) = self.options, index.sample_columns, self._resolve_features()
        is_traded, returns, can_buy = read_label_returns(
            index, [options.horizon, *options.learn_horizons], options.label_price
        )
        values = np.zeros((*is_traded.shape, len(window)), np.float32)
        cells = np.arange(is_traded.size, dtype=np.int32).reshape(is_traded.shape)
        cells[~is_traded] = -1
        _evaluate(index, window, np.arange(is_traded.shape[1]), cells, values.reshape(-1, len(window)))
        del cells
        rank_panel(values, is_traded, index.is_member, self._find_ranked(window))

        is_sample = is_traded[:, columns] & index.is_member[:, columns]
        context_rows, day_starts = number_rows_by_day(is_sample)
        inputs = context | self._resolve_training_inputs()
        table = np.empty((day_starts[-1], len(inputs)), np.float32)
        _evaluate(index, inputs, columns, context_rows, table)
        label = returns[:, :, 0].copy()
        is_usable = is_sample & can_buy & np.isfinite(label)
        if options.learn_requires:
            is_usable.T[is_sample.T] &= ~np.isnan(table[:, list(inputs).index(options.learn_requires)])
        # The paper's middle step, a signed logarithm of net profit, is monotonic and so changes no rank.
        is_ranked = self._find_ranked(inputs)
        rank_samples(table, day_starts, is_ranked)
        for column, text in enumerate(inputs.values()):
            if not is_ranked[column] and not is_category(text):
                table[:, column] = fill_missing(table[:, column])

        learn_label = self._compute_learn_label(returns, is_sample & can_buy, is_usable)
        if options.learn_neutralise:
            learn_label.T[is_sample.T] = self._neutralise(learn_label.T[is_sample.T], table, inputs, day_starts)
        return FilmPanel(index, values, is_sample, label, learn_label, table[:, : len(context)], context_rows)

    def _compute_learn_label(self, returns: np.ndarray, is_ranked: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
        """Return the mean over the horizons of each return's rank, mixed with its standardised value."""
        labels = np.where(is_ranked[:, :, None], returns, 0)
        rank_panel(labels, is_ranked, is_ranked, np.ones(labels.shape[2], bool))
        if weight := self.options.learn_return_weight:
            labels += weight * (standardise_returns(returns, is_usable[:, :, None], _RETURN_CLIP) * _RANK_STD - labels)
        return np.where(is_usable, labels.mean(axis=2), np.nan)

    def _neutralise(
        self, labels: np.ndarray, table: np.ndarray, inputs: dict[str, str], day_starts: np.ndarray
    ) -> np.ndarray:
        """Return each day's residuals of `labels` on the `learn_neutralise` columns of `table`."""
        columns = {list(inputs).index(name): is_category(inputs[name]) for name in self.options.learn_neutralise}
        styles = [column for column, has_categories in columns.items() if not has_categories]
        category = next((column for column in columns if column not in styles), None)
        for start, stop in pairwise(day_starts):
            day = table[start:stop]
            categories = None if category is None else day[:, category]
            labels[start:stop] = compute_residuals(labels[start:stop], day[:, styles], categories)
        return labels

    def _build_features(self, rows: Rows, is_raw: bool) -> pd.DataFrame:
        panel, (window, context) = self.panel, self._resolve_features()
        values = np.empty((len(rows.day), len(window) + len(context)), np.float32)
        if is_raw:
            # Evaluated again, since keeping the raw values would double the memory of every run.
            days, day = np.unique(rows.day, return_inverse=True)
            row_indices = np.full((len(panel.index.codes), len(days)), -1, np.int32)
            row_indices[rows.stock, day] = np.arange(len(values))
            _evaluate(panel.index, window | context, panel.index.sample_columns[days], row_indices, values)
        else:
            cells, context_rows = panel.get_flat_indices(rows), panel.context_rows[rows.stock, rows.day]
            for first in range(0, len(values), _ROWS_PER_BLOCK):
                block = slice(first, first + _ROWS_PER_BLOCK)
                values[block, : len(window)] = panel.values.reshape(-1, len(window))[cells[block]]
                values[block, len(window) :] = panel.context[context_rows[block]]
        return pd.DataFrame(values, columns=[*window, *context], copy=False)

    def _count_categories(self, column: int) -> int:
        if self.category_count is None:
            rows = self._select_rows(slice(None, self.fit_end_time), self.DK_I)[0]
            numbers = self.panel.context[self.panel.context_rows[rows.stock, rows.day], column]
            if (count := int(np.nanmax(numbers, initial=0)) + 1) > _MAX_CATEGORY_COUNT:
                raise InputError(f"The industry field reaches {count - 1}; expected 0 to {_MAX_CATEGORY_COUNT - 1}.")
            self.category_count = count
        return self.category_count

    def _build_samples(self, rows: Rows, labels: np.ndarray) -> "Samples":
        import torch

        from qlib_film.panel.samples import Samples, find_day_starts

        panel, (window, expressions) = self.panel, self._resolve_features()
        context, names = panel.context[panel.context_rows[rows.stock, rows.day]], list(expressions)
        for column in reversed([column for column, text in enumerate(expressions.values()) if is_category(text)]):
            numbers = np.arange(self._count_categories(column))
            context = np.hstack([context[:, :column], context[:, [column]] == numbers, context[:, column + 1 :]])
            names[column : column + 1] = [f"{names[column]}_{number}" for number in numbers]
        return Samples(
            panel=torch.from_numpy(panel.values).flatten(0, 1),
            ends=torch.from_numpy(panel.get_flat_indices(rows)),
            window=self.options.window,
            context=torch.from_numpy(context),
            labels=torch.from_numpy(labels),
            day_starts=find_day_starts(rows.day),
            feature_names=list(window),
            context_names=names,
        )


def _evaluate(
    index: PanelIndex, expressions: dict[str, str], columns: np.ndarray, row_indices: np.ndarray, out: np.ndarray
) -> None:
    days = columns + index.start
    evaluate_rows(index.reader, list(expressions.values()), index.codes, days, index.pool, row_indices, out)
