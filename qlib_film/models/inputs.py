"""Load samples from any Qlib dataset that has windows."""

import re
from typing import Any

import numpy as np
import pandas as pd
import torch
from qlib.data.dataset import DatasetH, TSDatasetH

from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.handlers.base import PanelHandler
from qlib_film.handlers.dataset import PanelDataset
from qlib_film.panel.samples import Samples, find_day_starts

_SUPPORTED_DATASETS = (
    "qlib_film's PanelDataset, a TSDatasetH, or a DatasetH whose columns are series like Alpha360's CLOSE59..CLOSE0"
)


def load_samples(dataset: Any, segment: Any, data_key: str, context: list[str] | None) -> tuple[Samples, pd.MultiIndex]:
    """`context` names the columns to condition on; None means the handler's fundamentals, if it has any."""
    if not isinstance(dataset, DatasetH):
        raise InputError(f"This model needs {_SUPPORTED_DATASETS}; got {type(dataset).__name__}.")
    if isinstance(segment, str) and segment not in dataset.segments:
        raise InputError(f"The dataset has no {segment} segment, only {', '.join(dataset.segments)}. Add one.")
    if isinstance(dataset, PanelDataset):
        samples, index = dataset.get_samples(segment, data_key)
        return samples if context is None else samples.select_context(
            _find_columns(context, samples.context_names)
        ), index
    if isinstance(dataset.handler, PanelHandler) and not isinstance(dataset, TSDatasetH):
        raise InputError(
            f"Use {type(dataset.handler).__name__} with qlib_film.handlers.PanelDataset, which provides its windows."
        )
    load = _load_from_sampler if isinstance(dataset, TSDatasetH) else _load_from_columns
    return load(dataset, segment, data_key, context or [])


def _find_columns(requested: list[str], names: list[str]) -> list[int]:
    for name in requested:
        if name not in names:
            raise make_unknown_name_error("context column", name, names)
    return [names.index(name) for name in requested]


def _to_finite_tensor(values: np.ndarray) -> torch.Tensor:
    """Return a float32 copy in which missing values are 0, the neutral input."""
    return torch.from_numpy(np.array(values, np.float32, order="C")).nan_to_num_(0, 0, 0)


def _select_rows_by_day(index: pd.MultiIndex, labels: np.ndarray, data_key: str) -> np.ndarray:
    order = np.argsort(index.get_level_values("datetime"), kind="stable")
    return order[np.isfinite(labels[order])] if data_key == "learn" else order


def _load_from_sampler(
    dataset: TSDatasetH, segment: Any, data_key: str, context: list[str]
) -> tuple[Samples, pd.MultiIndex]:
    sampler = dataset.prepare(segment, col_set=["feature", "label"], data_key=data_key)
    names, window = dataset.handler.get_cols("feature"), sampler.step_len
    context_columns = _find_columns(context, names)
    series = [column for column in range(len(names)) if column not in context_columns]
    # Transpose the sampler's (days, stocks) table of row indices, and pad it for each stock's first windows.
    row_map = np.pad(sampler.idx_arr.T, ((0, 0), (window - 1, 0)), constant_values=np.nan)
    ends = sampler.idx_map[:, 1].astype(np.int64) * row_map.shape[1] + sampler.idx_map[:, 0] + window - 1
    row_map = np.nan_to_num(row_map.ravel(), nan=sampler.nan_idx).astype(np.int64)
    labels, index = sampler.data_arr[row_map[ends], len(names)].astype(np.float32), sampler.get_index()
    rows = _select_rows_by_day(index, labels, data_key)
    return Samples(
        panel=_to_finite_tensor(sampler.data_arr[:, series]),
        ends=torch.from_numpy(ends[rows]),
        window=window,
        context=_to_finite_tensor(sampler.data_arr[np.ix_(row_map[ends[rows]], context_columns)]),
        labels=torch.from_numpy(labels[rows]),
        day_starts=find_day_starts(index[rows].get_level_values("datetime").to_numpy()),
        feature_names=[names[column] for column in series],
        context_names=context,
        row_map=torch.from_numpy(row_map),
    ), index[rows]


def _parse_series_columns(names: list[str]) -> tuple[list[str], list[str]]:
    """Return the series of columns such as CLOSE59..CLOSE0, and those columns by step and then series."""
    series = list(dict.fromkeys(re.sub(r"\d+$", "", name) for name in names))
    window = len(names) // max(len(series), 1)
    columns = [f"{name}{lag}" for lag in reversed(range(window)) for name in series]
    if window < 2 or set(columns) != set(names):
        raise InputError(
            f"This model needs windows: {_SUPPORTED_DATASETS}. For Alpha158, use TSDatasetH instead of DatasetH."
        )
    return series, columns


def _load_from_columns(
    dataset: DatasetH, segment: Any, data_key: str, context: list[str]
) -> tuple[Samples, pd.MultiIndex]:
    frame = dataset.prepare(segment, col_set=["feature", "label"], data_key=data_key)
    labels = frame["label"].iloc[:, 0].to_numpy(np.float32)
    rows = _select_rows_by_day(frame.index, labels, data_key)
    features, index = frame["feature"], frame.index[rows]
    names = list(features.columns)
    _find_columns(context, names)
    # A context column may be one step of a series, which then keeps it.
    series_names = {re.sub(r"\d+$", "", name) for name in names if name not in context}
    series, columns = _parse_series_columns([name for name in names if re.sub(r"\d+$", "", name) in series_names])
    window = len(columns) // len(series)
    return Samples(
        panel=_to_finite_tensor(features[columns].to_numpy()).view(-1, len(series)),
        ends=torch.from_numpy((rows + 1) * window - 1),
        window=window,
        context=_to_finite_tensor(features[context].to_numpy()[rows]),
        labels=torch.from_numpy(labels[rows]),
        day_starts=find_day_starts(index.get_level_values("datetime").to_numpy()),
        feature_names=series,
        context_names=context,
    ), index
