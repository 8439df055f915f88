"""Walk-forward fitting of any Qlib model."""

from typing import Any

import pandas as pd
from pydantic import PositiveInt
from qlib.data.dataset import DatasetH
from qlib.model.base import Model

from qlib_film.errors import InputError
from qlib_film.executors import Executor, get_default_executor
from qlib_film.handlers.base import PanelHandler
from qlib_film.handlers.cloning import clone_dataset, copy_without_data
from qlib_film.market.calendar import get_day_range
from qlib_film.models.members import make_model, predict_scores
from qlib_film.models.refitting import (
    TrainingLength,
    get_training_length,
    list_leaf_models,
    list_models_needing_validation,
    list_networks,
)
from qlib_film.models.window_dates import Segments, WindowSchedule, parse_segments
from qlib_film.models.window_fitting import FittedWindow, WindowFitter
from qlib_film.options import Options
from qlib_film.qlib_adapter import get_active_reader
from qlib_film.tracking.validation import check_active_task


class RollingOptions(Options):
    model: dict[str, Any]
    months: PositiveInt = 12
    sliding: bool = False
    train_to_start: bool = False
    warm_start: bool = False
    warm_start_epochs: PositiveInt | None = None
    cache: bool = True
    jobs: PositiveInt = 1
    cluster: str | None = None


class Rolling(Model):
    """Fits one model and one set of statistics for each window; docs/walk-forward.md lists the options."""

    options_type = RollingOptions
    training_length: TrainingLength = None
    """With `train_to_start`, the epochs or boosting rounds of every window."""

    def __init__(self, **options: Any) -> None:
        parsed = RollingOptions.parse(type(self).__name__, options)
        model = make_model(parsed.model)
        if parsed.train_to_start and (unsupported := list_models_needing_validation(model)):
            raise InputError(f"{type(unsupported[0]).__name__} needs a valid segment. Remove train_to_start.")
        if parsed.warm_start and not list_networks(model):
            raise InputError("warm_start applies to qlib_film's networks, and `model` has none. Remove warm_start.")
        if parsed.warm_start_epochs and not (parsed.warm_start and parsed.train_to_start):
            raise InputError("warm_start_epochs needs `warm_start: true` and `train_to_start: true`.")
        self.options = dict(parsed)
        self.fits: dict[pd.Timestamp, FittedWindow] = {}
        """By the first date that each one scores, in ascending order."""

    @property
    def latest_segments(self) -> dict[str, Any]:
        """The segments of the last window; empty before `fit`."""
        return self.fits[max(self.fits)][1].segments if self.fits else {}

    def fit(self, dataset: DatasetH, reweighter: None = None) -> "Rolling":
        if reweighter is not None:
            raise InputError("Rolling does not weight samples. Remove the reweighter.")
        check_active_task()
        options, reader = RollingOptions(**self.options), get_active_reader()
        segments = parse_segments(dataset.segments, reader.days)
        windows = WindowSchedule(segments, options.sliding, options.train_to_start).list_windows(options.months)
        by_start = {window["test"][0]: window for window in windows if get_day_range(reader.days, *window["test"])}
        if not by_start:
            raise InputError(f"Segment test {dataset.segments['test']} has no day; the data ends on {reader.days[-1]}.")
        # Some of Qlib's networks read the test segment in `fit`. Other fits stay cached as that segment grows.
        if not list_models_needing_validation(make_model(options.model)):
            by_start = {start: _drop_test_segment(window) for start, window in by_start.items()}

        fitter, fits = WindowFitter(options.model, dataset, reader, options.cache), {}
        self.fits, self.training_length, previous = {}, None, None
        if options.train_to_start and "valid" in segments:
            task = fitter.make_task(_drop_test_segment(segments), None)
            previous, _ = fits[segments["train"][0]] = fitter.fit_window(task, "Finding the training length")
            self.training_length = get_training_length(previous, options.warm_start_epochs)
        elif options.train_to_start:
            raise InputError("train_to_start needs a valid segment, on which it finds the epochs or boosting rounds.")
        if options.warm_start:
            for number, (start, window) in enumerate(by_start.items(), 1):
                task = fitter.make_task(window, self.training_length, previous)
                previous, _ = fits[start] = fitter.fit_window(task, f"Window {number} of {len(by_start)}")
        else:
            executor = Executor(options.jobs, options.cluster)
            tasks = [fitter.make_task(window, self.training_length) for window in by_start.values()]
            fitted = fitter.fit_windows(tasks, executor if executor.is_parallel else get_default_executor())
            fits |= dict(zip(by_start, fitted, strict=True))
        self.fits = fits
        return self

    def predict(self, dataset: DatasetH, segment: Any = "test") -> pd.Series:
        """The first model also scores all earlier days, and the last model all later days."""
        if not self.fits:
            raise InputError("This Rolling is not fitted yet. Call fit first.")
        days = get_active_reader().days
        dates = dataset.segments[segment] if isinstance(segment, str) else segment
        requested = get_day_range(days, *((dates.start, dates.stop) if isinstance(dates, slice) else dates))
        edges = [0, *(get_day_range(days, start, None).start for start in list(self.fits)[1:]), len(days)]
        has_panel = isinstance(dataset.handler, PanelHandler)
        options = {"sampling": dataset.handler.options.sampling} if has_panel else {}
        parts = []
        for (model, fitted_dataset), start, stop in zip(self.fits.values(), edges, edges[1:], strict=False):
            if span := range(max(start, requested.start), min(stop, requested.stop)):
                part = clone_dataset(fitted_dataset, {"test": days[[span[0], span[-1]]]}, data_from=dataset, **options)
                if not has_panel or len(part.prepare("test", "label")):
                    parts.append(predict_scores(model, part, "test"))
        if not parts:
            raise InputError(f"Segment {segment} has no samples. Change its dates.")
        return pd.concat(parts).sort_index()


def _drop_test_segment(segments: Segments) -> Segments:
    return {name: dates for name, dates in segments.items() if name != "test"}


def _wrap_fitted_model(model: Model, model_config: dict[str, Any], dataset: DatasetH, start: pd.Timestamp) -> Rolling:
    """Return a Rolling whose only window is `model`, as if it had found the training length."""
    if any(isinstance(leaf, Rolling) for leaf in list_leaf_models(model)):
        raise InputError("Cannot refit a Blend that has a Rolling as a member. Put the Blend inside the Rolling.")
    train_to_start = not list_models_needing_validation(model)
    rolling = Rolling(model=model_config, train_to_start=train_to_start)
    rolling.fits = {start: (model, copy_without_data(dataset))}
    rolling.training_length = get_training_length(model) if train_to_start else None
    return rolling


def fit_latest_window(model: Model, model_config: dict[str, Any], dataset: DatasetH, day: int | None = None) -> Rolling:
    """Fit the walk-forward window that starts after calendar index `day`, by default the last day of the data.

    `model` and `dataset` are those of a finished run, and `model_config` is its task's model. A model that is not
    a Rolling is treated as one with `train_to_start`, if it can fit without a valid segment. The result scores
    from `day` on with the new window, and earlier days as `model` does. `model` is not modified.
    """
    reader = get_active_reader()
    day = len(reader.days) - 1 if day is None else day
    date, segments = pd.Timestamp(reader.days[day]), parse_segments(dataset.segments, reader.days)
    if not isinstance(model, Rolling):
        model = _wrap_fitted_model(model, model_config, dataset, segments["train"][0])
    options = RollingOptions(**model.options)
    window = WindowSchedule(segments, options.sliding, options.train_to_start).get_latest_window(reader, day)
    known = {start: fit for start, fit in model.fits.items() if start <= date}
    previous = known[max(known)][0] if options.warm_start and known else None
    fitter = WindowFitter(options.model, dataset, reader, options.cache)
    refitted = Rolling(**model.options)
    refitted.training_length = model.training_length
    refitted.fits = known | {
        date: fitter.fit_window(fitter.make_task(window, model.training_length, previous), "Refit")
    }
    return refitted
