"""Rolling and fit_latest_window: window dates, purging, training lengths, caching and parallel windows."""

import pickle
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from qlib.contrib.data.handler import Alpha360
from qlib.data.dataset import DatasetH

from qlib_film.data.convert import convert
from qlib_film.errors import InputError
from qlib_film.experiments.recording import record_run
from qlib_film.handlers import FilmHandler
from qlib_film.handlers.cloning import clone_dataset
from qlib_film.market.calendar import get_day_range
from qlib_film.models import Rolling, window_fitting
from qlib_film.models.members import make_model
from qlib_film.models.rolling import fit_latest_window
from qlib_film.models.window_dates import WindowSchedule, parse_segments
from tests.helpers import (
    SHORT_SEGMENTS,
    activate_directory,
    change_future,
    make_alpha360_dataset,
    make_film_dataset,
    make_qlib_handler,
)


def make_config(class_path, **options):
    return {"class": class_path, "kwargs": options}


RIDGE = make_config("qlib.contrib.model.linear.LinearModel", estimator="ridge", alpha=9)
LIGHTGBM_PARAMETERS = {"learning_rate": 0.02, "num_leaves": 4, "num_threads": 1}
LIGHTGBM = make_config("qlib.contrib.model.gbdt.LGBModel", early_stopping_rounds=5, **LIGHTGBM_PARAMETERS)
XGBOOST = make_config("qlib.contrib.model.xgboost.XGBModel", eta=0.05, max_depth=2, nthread=1)
NETWORK = make_config("qlib_film.models.FusionRanker", hidden=4, n_epochs=2, seeds=[1], encoder="lstm", batch_size=None)
BLEND = make_config("qlib_film.models.Blend", members={"trees": LIGHTGBM, "network": NETWORK})
SEGMENTS = SHORT_SEGMENTS | {"test": ("2016-05-01", "2016-07-31")}


def make_dataset(segments=SEGMENTS):
    return make_film_dataset(segments, start_time="2016-01-01", end_time="2016-12-31", window=2, sampling=2, horizon=5)


def start_run(model_config):
    dataset_config = {"class": "PanelDataset", "module_path": "qlib_film.handlers"}
    return record_run("walk", "walk", {"task": {"model": model_config, "dataset": dataset_config}}, {})


def format_segments(segments):
    return {name: tuple(f"{day:%F}" for day in dates) for name, dates in segments.items()}


def get_day(reader, date):
    return get_day_range(reader.days, None, date)[-1]


@pytest.fixture
def fitted_windows(monkeypatch):
    """The last training date of each window that is fitted in this process."""
    dates, fit = [], window_fitting.WindowTask.fit

    def fit_and_count(task, dataset):
        fitted = fit(task, dataset)
        dates.append(f"{task.segments['train'][1]:%F}")
        return fitted

    monkeypatch.setattr(window_fitting.WindowTask, "fit", fit_and_count)
    return dates


@pytest.mark.parametrize(("sliding", "start"), [(False, "2016-01-01"), (True, "2016-03-01")])
def test_window_dates(reader, sliding, start):
    segments, test = parse_segments(SEGMENTS, reader.days), {"test": ("2016-07-01", "2016-07-31")}
    windows = WindowSchedule(segments, sliding).list_windows(2)
    assert len(windows) == 2 and format_segments(windows[0])["test"] == ("2016-05-01", "2016-06-30")
    assert format_segments(windows[1]) == {"train": (start, "2016-05-31"), "valid": ("2016-06-01", "2016-06-30")} | test
    to_start = WindowSchedule(segments, sliding, train_to_start=True)
    assert format_segments(to_start.list_windows(2)[1]) == {"train": (start, "2016-06-30")} | test
    between_windows = to_start.get_latest_window(reader, get_day(reader, "2016-07-13"))
    assert format_segments(between_windows) == {"train": (start, "2016-07-13")}


def test_windows_partition_the_test_segment_and_never_train_on_it(reader):
    generator = np.random.default_rng(0)
    for _ in range(100):
        starts = pd.Timestamp("2015-01-01") + pd.to_timedelta(np.cumsum(generator.integers(30, 400, 4)), "D")
        ends = starts[1:] - pd.Timedelta(days=1)
        segments = dict(zip(("train", "valid", "test"), zip(starts, ends, strict=False), strict=True))
        schedule = WindowSchedule(segments, *generator.integers(0, 2, 2))
        windows = schedule.list_windows(int(generator.integers(1, 7)))
        covered = [day for window in windows for day in get_day_range(reader.days, *window["test"])]
        assert covered == list(get_day_range(reader.days, *segments["test"]))
        for window in windows:
            test_start = window.pop("test")[0]
            assert all(end < test_start for _, end in window.values())
            latest = schedule.get_latest_window(reader, get_day(reader, test_start - pd.Timedelta(days=1)))
            assert latest == window


def make_panel_dataset():
    return make_alpha360_dataset(SEGMENTS, window=5, instruments="csi100")


def make_qlib_dataset():
    return DatasetH(make_qlib_handler(Alpha360, end="2016-07-31"), SEGMENTS)


@pytest.fixture(scope="module")
def changed_directory(market, tmp_path_factory):
    root = tmp_path_factory.mktemp("changed")
    change_future(market, "2016-06-15", "changed").write(root / "files")
    convert(root / "files", root / "qlib")
    return root / "qlib"


@pytest.mark.parametrize(
    ("make", "train_to_start", "last_days"),
    [
        (make_panel_dataset, False, ["2016-03-29", "2016-04-27", "2016-05-27"]),
        (make_panel_dataset, True, ["2016-03-29", "2016-04-27", "2016-05-27", "2016-06-28"]),
        (make_qlib_dataset, False, ["2016-03-29", "2016-04-27", "2016-05-27"]),
    ],
)
def test_each_window_refits_purges_and_ignores_later_data(reader, changed_directory, make, train_to_start, last_days):
    dataset, options = make(), {"model": RIDGE, "months": 1, "train_to_start": train_to_start}
    model = Rolling(**options).fit(dataset)
    scores = pickle.loads(pickle.dumps(model)).predict(dataset)
    assert scores.index.equals(dataset.prepare("test").index)
    datasets = [fitted for _, fitted in model.fits.values()]
    if make is make_panel_dataset:
        statistics = [fitted.handler.statistics for fitted in datasets]
        purged = [fitted.prepare("train", "label").index[-1][0] for fitted in datasets]
    else:
        statistics = [fitted.handler.infer_processors[0].mean_train for fitted in datasets]
        purged = [fitted.segments["train"][1] for fitted in datasets]
    assert len({values.tobytes() for values in statistics}) == len(last_days)
    assert [str(day)[:10] for day in purged] == last_days
    if make is make_panel_dataset:
        for (window_model, fitted), month in zip(list(model.fits.values())[-3:], ("05", "06", "07"), strict=True):
            expected = window_model.predict(clone_dataset(fitted, {"test": SEGMENTS["test"]}))
            np.testing.assert_allclose(scores.loc[f"2016-{month}"], expected.loc[f"2016-{month}"], atol=1e-6)

    activate_directory(changed_directory)
    dataset = make()
    changed = Rolling(**options).fit(dataset).predict(dataset)
    assert changed.loc[:"2016-06-15"].equals(scores.loc[:"2016-06-15"]) and not changed.equals(scores)


@pytest.mark.parametrize("config", [LIGHTGBM, XGBOOST], ids=["lightgbm", "xgboost"])
def test_trees_train_to_the_start_for_the_rounds_found_on_validation(reader, config):
    dataset = make_dataset()
    with start_run(config):
        model, plain = Rolling(model=config, months=2, train_to_start=True).fit(dataset), make_model(config)
        plain.fit(dataset)
    assert (
        model.predict(dataset, "valid")
        .loc[:"2016-04-20"]
        .equals(plain.predict(dataset, "valid").loc[:"2016-04-20"].rename("score"))
    )
    # Five trading days before 2016-06-30.
    training = dataset.prepare(slice("2016-01-01", "2016-06-23"), data_key="learn")
    features, labels = training.drop(columns="label").to_numpy(), training["label"]
    july = dataset.prepare(slice("2016-07-01", "2016-07-31"), "feature").to_numpy()
    if config is LIGHTGBM:
        parameters = LIGHTGBM_PARAMETERS | {"verbosity": -1}
        expected = lightgbm.train(parameters, lightgbm.Dataset(features, labels), plain.model.best_iteration)
        expected = expected.predict(july)
    else:
        expected = xgboost.train(config["kwargs"], xgboost.DMatrix(features, labels), plain.model.best_iteration + 1)
        expected = expected.predict(xgboost.DMatrix(july))
    np.testing.assert_allclose(model.predict(dataset).loc["2016-07-01":], expected, atol=1e-7)


def test_a_warm_start_continues_from_the_previous_window(reader):
    dataset = make_dataset()
    model = Rolling(model=NETWORK, months=2, train_to_start=True, warm_start=True, warm_start_epochs=1).fit(dataset)
    _, (first, _), (second, second_dataset) = model.fits.values()
    expected = make_model(NETWORK).fit(second_dataset, epochs=1, warm_start=first)
    assert second.predict(dataset).equals(expected.predict(dataset))
    assert not second.predict(dataset).equals(make_model(NETWORK).fit(second_dataset, epochs=1).predict(dataset))


@pytest.mark.parametrize(
    "options",
    [{"model": LIGHTGBM, "sliding": True}, {"model": BLEND, "train_to_start": True, "warm_start": True}],
    ids=["sliding", "warm"],
)
def test_a_refit_equals_the_walk_forward_window(reader, options):
    options, short = (
        options | {"months": 1, "cache": False},
        make_dataset(SEGMENTS | {"test": ("2016-05-01", "2016-05-31")}),
    )
    with start_run(options["model"]) as recorder:
        expected = Rolling(**options).fit(make_dataset()).predict(make_dataset())
        recorder.save_objects(**{"params.pkl": None})
    with start_run(options["model"]):
        model = Rolling(**options).fit(short)
        for date in ("2016-05-31", "2016-06-30"):
            model = pickle.loads(pickle.dumps(fit_latest_window(model, {}, short, get_day(reader, date))))
    refit_days = pd.to_datetime(["2016-05-31", "2016-06-30"])
    scores, expected = (
        values[~values.index.isin(refit_days, "datetime")] for values in (model.predict(make_dataset()), expected)
    )
    assert scores.equals(expected) and model.latest_segments["train"][1] >= "2016-05-31"


def test_a_plain_run_is_refitted_like_train_to_start(reader):
    dataset = make_dataset()
    with start_run(BLEND):
        refitted = fit_latest_window(make_model(BLEND).fit(dataset), BLEND, dataset, get_day(reader, "2016-06-30"))
        expected = Rolling(model=BLEND, months=2, train_to_start=True, cache=False).fit(dataset)
    july = slice("2016-07-01", "2016-07-31")
    assert refitted.predict(dataset, july).equals(expected.predict(dataset, july))
    assert refitted.latest_segments == {"train": ("2016-01-04", "2016-06-30")}
    with pytest.raises(InputError, match="Cannot refit through 2016-04-15"):
        fit_latest_window(refitted, BLEND, dataset, get_day(reader, "2016-04-15"))


def test_an_interrupted_run_resumes_from_its_last_window(reader, fitted_windows, monkeypatch):
    dataset, model = make_dataset(), Rolling(model=RIDGE, months=1, cache=False)
    expected, fit_model = model.fit(dataset).predict(dataset), window_fitting.fit_model
    fitted_windows.clear()

    def fit_or_interrupt(*arguments):
        if len(fitted_windows) == 2:
            raise KeyboardInterrupt
        fit_model(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), start_run(RIDGE):
        patch.setattr(window_fitting, "fit_model", fit_or_interrupt)
        model.fit(dataset)
    with start_run(RIDGE):
        assert model.fit(dataset).predict(dataset).equals(expected)
    assert fitted_windows == ["2016-03-31", "2016-04-30", "2016-05-31"]


def test_cached_windows_depend_on_the_recipe_and_on_past_data_only(reader, changed_directory, fitted_windows):
    def list_new_windows(test_end="2016-07-31", config=RIDGE, **handler_options):
        fitted_windows.clear()
        dataset = make_dataset(SEGMENTS | {"test": ("2016-05-01", test_end)})
        dataset.handler.config(**handler_options)
        with start_run(config) as recorder:
            Rolling(model=config, months=1, train_to_start=True).fit(dataset)
            recorder.save_objects(**{"params.pkl": None})
        return [date[5:] for date in fitted_windows]

    every_window = ["03-31", "04-30", "05-31", "06-30"]
    assert list_new_windows() == every_window
    assert list_new_windows("2016-08-15", end_time="2016-08-15") == ["07-31"]
    assert list_new_windows(horizon=4) == every_window
    assert list_new_windows(config=make_config(RIDGE["class"], estimator="ridge", alpha=1)) == every_window
    activate_directory(changed_directory)
    assert "06-30" in list_new_windows()


def test_the_panel_is_built_once(reader, monkeypatch):
    builds, setup_data = [], FilmHandler.setup_data
    monkeypatch.setattr(FilmHandler, "setup_data", lambda *arguments: builds.append(setup_data(*arguments)))
    dataset = make_dataset()
    Rolling(model=RIDGE, months=1, train_to_start=True).fit(dataset).predict(dataset)
    assert len(builds) == 1


def test_windows_in_other_processes_give_the_same_scores(reader, fitted_windows):
    dataset = make_dataset()
    with start_run(LIGHTGBM):
        scores = Rolling(model=LIGHTGBM, months=2, jobs=2).fit(dataset).predict(dataset)
        assert not fitted_windows and len(list(Path(".qlib_film/windows").iterdir())) == 2
        assert Rolling(model=LIGHTGBM, months=2, cache=False).fit(dataset).predict(dataset).equals(scores)
    assert len(fitted_windows) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": make_config("qlib.contrib.model.pytorch_gru.GRU"), "train_to_start": True}, "GRU needs a valid"),
        ({"model": LIGHTGBM, "warm_start": True}, "has none"),
        ({"model": NETWORK, "warm_start": True, "warm_start_epochs": 1}, "train_to_start"),
    ],
)
def test_invalid_options_fail_before_training(options, message):
    with pytest.raises(InputError, match=message):
        Rolling(**options)
