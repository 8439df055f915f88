"""The Optuna search in compare: validation folds only, resumption, and the chosen workflow."""

from pathlib import Path

import pandas as pd
import pytest
from qlib.contrib.model.gbdt import LGBModel
from qlib.workflow import R

from qlib_film.errors import InputError
from qlib_film.experiments import search
from qlib_film.experiments.compare import compare
from qlib_film.experiments.run_store import RunStore
from qlib_film.experiments.workflows import load_workflow
from qlib_film.handlers import FilmHandler
from tests.helpers import activate_directory, make_film_dataset

SPACE = ["learning_rate=0.01..0.5:log", "num_leaves=2..8", "handler.learn_sampling=1,5"]


def test_the_best_trial_on_validation_folds_is_written_and_tested_alone(write_workflow, inline_jobs, market_directory):
    table = compare([write_workflow("w.yaml")], "out", search=SPACE, trials=3, folds=2).table
    trials = pd.read_csv("out/w_trials.csv")
    best, task = trials.loc[trials["Rank IC"].idxmax()], load_workflow(Path("out/w_best.yaml")).task
    options, handler_options = task["model"]["kwargs"], task["dataset"]["kwargs"]["handler"]["kwargs"]
    assert trials["Rank IC"].nunique() == 3 and options["num_boost_round"] == 5
    assert [options["learning_rate"], options["num_leaves"], handler_options["learn_sampling"]] == best.to_list()[1:4]
    store = RunStore("mlflow.db")
    assert table["workflow"].to_list() == ["w_best"] and len(store.list_finished_runs()) == 1
    assert store.find(["w_best"])[0].task == task

    activate_directory(market_directory)
    rank_ics = []
    for train_end, *valid in [("2015-12-31", "2016-01-01", "2016-02-29"), ("2016-02-29", "2016-03-01", "2016-04-30")]:
        dataset = make_film_dataset({"train": ("2015-09-01", train_end), "valid": valid}, **handler_options)
        with R.start(experiment_name="reference"):
            (model := LGBModel(**options)).fit(dataset)
        pairs = dataset.prepare("valid", "label").assign(score=model.predict(dataset, "valid"))
        rank_ics.append(pairs.groupby("datetime").apply(lambda day: day.corr("spearman").iloc[0, 1]).mean())
    assert best["Rank IC"] == pytest.approx(sum(rank_ics) / 2, abs=1e-6)


def test_a_trial_loads_no_day_of_the_test_segment(write_workflow, inline_jobs, monkeypatch):
    last_days, setup_data = [], FilmHandler.setup_data

    def record_last_day(handler, *arguments):
        setup_data(handler, *arguments)
        last_days.append((len(inline_jobs), handler.fetch(col_set="label").index[-1][0]))

    monkeypatch.setattr(FilmHandler, "setup_data", record_last_day)
    compare([write_workflow("w.yaml")], "out", search=SPACE, trials=1, folds=1)
    assert {job_number for job_number, day in last_days if day > pd.Timestamp("2016-04-30")} == {2}
    assert 1 in dict(last_days)


def test_a_repeated_combination_is_not_trained_again(write_workflow, inline_jobs):
    compare([write_workflow("w.yaml")], "out", search=["num_leaves=2,8"], trials=4, folds=1)
    trials = pd.read_csv("out/w_trials.csv")
    assert trials["Rank IC"].notna().all() and len(inline_jobs) == trials["num_leaves"].nunique() + 1


def test_an_interrupted_search_resumes_with_the_same_trials(write_workflow, inline_jobs, monkeypatch):
    path, failing_calls = write_workflow("w.yaml"), []

    def run_batch(self, study, numbers, *arguments):
        for number in numbers:
            if number in failing_calls:
                failing_calls.remove(number)
                raise KeyboardInterrupt
            scored.append(number)
            study.tell(number, -abs(study.trials[number].user_attrs["options"]["learning_rate"] - 0.1))

    monkeypatch.setattr(search.Search, "_run_batch", run_batch)
    scored = []
    compare([path], "unbroken", search=SPACE, trials=13, folds=1)
    scored, failing_calls = [], [11]
    with pytest.raises(KeyboardInterrupt):
        compare([path], "resumed", search=SPACE, trials=13, folds=1)
    compare([path], "resumed", search=SPACE, trials=13, folds=1)
    assert scored == list(range(13))
    assert Path("resumed/w_trials.csv").read_text() == Path("unbroken/w_trials.csv").read_text()


@pytest.mark.parametrize(
    ("text", "folds", "message"),
    [
        ("strategy.topk=5..50", 1, "Use --set"),
        ("handler.horizon=5,20", 1, "Use --set"),
        ("learning_rate=0..1:log", 1, "0 < LOW < HIGH"),
        ("num_leaves=8..2", 1, "LOW < HIGH"),
        ("num_leaves=2-8", 1, "neither"),
        ("lerning_rate=0.1..0.2", 1, "Did you mean 'learning_rate'"),
        ("handler.window=0..5", 1, "window=0"),
        ("num_leaves=2..8", 4, "Use --folds 3"),
    ],
)
def test_an_invalid_search_fails_before_any_trial(write_workflow, text, folds, message):
    with pytest.raises(InputError, match=message):
        compare([write_workflow("w.yaml")], "out", search=[text], folds=folds)
    assert not Path("out").exists()
