"""Copy a dataset to other dates. This works for Qlib's handlers as well as ours."""

import pickle
from typing import Any

from qlib.data.dataset import DatasetH
from qlib.data.dataset.handler import DataHandlerLP

from qlib_film.errors import InputError
from qlib_film.handlers.base import PanelHandler
from qlib_film.handlers.dataset import PanelDataset, purge_segment
from qlib_film.handlers.labels import count_days_ahead
from qlib_film.market.calendar import get_day_range
from qlib_film.qlib_adapter import get_active_reader


def copy_without_data(dataset: DatasetH) -> DatasetH:
    """Return a copy that has only the options and the fitted statistics."""
    dataset.config(dump_all=False, recursive=True)
    return pickle.loads(pickle.dumps(dataset))


def get_label_reach(handler: DataHandlerLP) -> int:
    """Return how many days ahead the handler's labels look."""
    if isinstance(handler, PanelHandler):
        return handler.label_span[1]
    fields = getattr(handler.data_loader, "fields", None)
    if not isinstance(fields, dict) or "label" not in fields:
        raise InputError("Cannot tell how far this handler's labels look ahead. Give it a label expression.")
    return count_days_ahead(fields["label"][0])


def clone_dataset(
    dataset: DatasetH, segments: dict[str, Any], *, data_from: DatasetH | None = None, **panel_options: Any
) -> DatasetH:
    """Return `dataset` with other segments. Statistics are refitted on a train segment, and otherwise kept.

    A panel handler shares the built panel of `data_from`, by default of `dataset`, if that has equal options and covers
    the dates. Otherwise only the dates that `segments` need are loaded.
    """
    clone, reader = copy_without_data(dataset), get_active_reader()
    handler, days, is_refit = clone.handler, reader.days, "train" in segments
    ranges = {name: get_day_range(days, *dates) for name, dates in segments.items()}
    if is_refit and not isinstance(clone, PanelDataset):
        reach = get_label_reach(handler)
        ranges = {name: purge_segment(name, day_range, reach) for name, day_range in ranges.items()}
    for name, day_range in ranges.items():
        if not day_range:
            raise InputError(f"No trading day in {name} {segments[name]}; the data runs from {days[0]} to {days[-1]}.")
    clone.segments = {name: (str(days[item[0]]), str(days[item[-1]])) for name, item in ranges.items()}
    lookback = getattr(clone, "step_len", 0) or getattr(clone, "seq_len", 0)
    first, last = min(item[0] for item in ranges.values()), max(item[-1] for item in ranges.values())
    dates = {"start_time": str(days[max(first - lookback, 0)]), "end_time": str(days[last])}
    if isinstance(handler, PanelHandler):
        handler.config(**dates, **panel_options)
        if is_refit:
            handler.fit_on(*clone.segments["train"])
        handler.share_panel((data_from or dataset).handler, reader)
        if not isinstance(clone, PanelDataset):
            clone.setup_data()
        return clone
    fit_dates = (
        dict(zip(("fit_start_time", "fit_end_time"), clone.segments["train"], strict=True)) if is_refit else None
    )
    handler.config(**dates, processor_kwargs=fit_dates)
    clone.setup_data(handler_kwargs={"init_type": DataHandlerLP.IT_FIT_SEQ if is_refit else DataHandlerLP.IT_LS})
    return clone
