"""Search a workflow's options with Optuna, on validation folds only."""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from qlib.cli.run import sys_config
from qlib.utils import init_instance_by_config

from qlib_film.console import log_info
from qlib_film.errors import InputError
from qlib_film.executors import Executor, Job
from qlib_film.experiments.job import check_task, open_workflow
from qlib_film.experiments.run_store import RunStore
from qlib_film.experiments.variants import (
    MAX_RUNS,
    FitOverrides,
    get_base_model_config,
    parse_assignment,
    set_option,
    split_option,
)
from qlib_film.experiments.workflows import Workflow, load_workflow, parse_yaml, save_workflow
from qlib_film.handlers.cloning import clone_dataset
from qlib_film.handlers.dataset import PanelDataset
from qlib_film.market.calendar import get_day_range
from qlib_film.models.members import list_option_names, make_model, predict_scores
from qlib_film.models.rolling import Rolling
from qlib_film.models.window_dates import Segments, make_validation_folds, parse_segments
from qlib_film.qlib_adapter import get_active_reader, init_without_recorder
from qlib_film.report.spreadsheet import write_csv
from qlib_film.stats.metrics import compute_daily_ic
from qlib_film.tracking.fingerprint import compute_digest, compute_training_key

if TYPE_CHECKING:
    import optuna

# With other values of these, trials would be scored on other stocks, days or returns.
_SAMPLE_OPTIONS = ("instruments", "sampling", "horizon", "label", "label_price", "end_time")
_RANGE = re.compile(r"([-+\d.eE]+?)\s*\.\.\s*([-+\d.eE]+)\s*(:log)?")
_SIGNIFICANT_DIGITS = 3


@dataclass(frozen=True)
class Dimension:
    """The choices of one option or, if `is_range`, its lower and upper bound."""

    values: list[Any]
    is_range: bool = False
    is_log: bool = False

    def suggest_value(self, trial: "optuna.Trial", option: str) -> Any:
        if not self.is_range:
            # Optuna stores only scalars, and a choice may be a list.
            return self.values[trial.suggest_categorical(option, range(len(self.values)))]
        low, high = self.values
        if isinstance(low, int) and isinstance(high, int):
            return trial.suggest_int(option, low, high, log=self.is_log)
        value = trial.suggest_float(option, low, high, log=self.is_log)
        return float(np.clip(float(f"{value:.{_SIGNIFICANT_DIGITS}g}"), low, high))


def parse_search_space(texts: Sequence[str]) -> dict[str, Dimension]:
    """Parse `--search` values of the form OPTION=LOW..HIGH, OPTION=LOW..HIGH:log or OPTION=A,B."""
    space = {}
    for option, values in (parse_assignment(text, "--search") for text in texts):
        section, name = split_option(option)
        excluded = {"model": set(list_option_names(Rolling)) - {"model"}, "handler": _SAMPLE_OPTIONS}
        if section not in excluded or name in excluded[section]:
            raise InputError(
                f"--search cannot compare values of {option} by Rank IC on the same validation samples. Use --set."
            )
        if match := _RANGE.fullmatch(values):
            bounds, is_log = parse_yaml(f"[{match[1]}, {match[2]}]", f"--search {option}"), bool(match[3])
            minimum = 0 if is_log else -math.inf
            if not all(isinstance(bound, int | float) for bound in bounds) or not minimum < bounds[0] < bounds[1]:
                raise InputError(f"--search {option}={values} needs numbers with {'0 < ' * is_log}LOW < HIGH.")
            space[option] = Dimension(bounds, is_range=True, is_log=is_log)
        else:
            space[option] = Dimension(parse_yaml(f"[{values}]", f"--search {option}"))
            if len(space[option].values) < 2:
                raise InputError(f"--search {option}={values} is neither LOW..HIGH, LOW..HIGH:log nor A,B.")
    return space


def score_folds(workflow: Workflow, folds: list[Segments], data_version: str) -> list[float]:
    """Return the validation Rank IC of each fold. The dataset ends with the last valid segment."""
    sys_config(workflow.config, workflow.path)
    init_without_recorder(workflow.config["qlib_init"])
    if _compute_data_version(folds) != data_version:
        raise InputError("The data changed while the search was running. Run it again.")
    config = copy.deepcopy(workflow.task["dataset"])
    config["kwargs"]["segments"] = {name: [f"{day:%F}" for day in dates] for name, dates in folds[-1].items()}
    config["kwargs"]["handler"].setdefault("kwargs", {})["end_time"] = f"{folds[-1]['valid'][1]:%F}"
    dataset, rank_ics = init_instance_by_config(config), []
    for segments in folds:
        model, fold = make_model(get_base_model_config(workflow.task["model"])), clone_dataset(dataset, segments)
        if isinstance(fold, PanelDataset):
            labels = fold.prepare("valid", "label").iloc[:, 0]
        else:
            labels = fold.handler.fetch(slice(*fold.segments["valid"]), col_set="label").iloc[:, 0]
        # Some of Qlib's models can score only the segment named test.
        fold.segments["test"] = tuple(labels.index.unique("datetime").sort_values()[[0, -1]])
        model.fit(fold)
        scores = predict_scores(model, fold, "test")
        rank_ics.append(float(compute_daily_ic(scores, labels.reindex(scores.index))["Rank IC"].mean()))
    if not np.isfinite(rank_ics).all():
        raise InputError(f"The scores of a fold are constant, so it has no Rank IC: {rank_ics}.")
    return rank_ics


def _compute_data_version(folds: list[Segments]) -> str:
    reader = get_active_reader()
    return reader.compute_history_fingerprint(get_day_range(reader.days, None, folds[-1]["valid"][1])[-1])


class Search:
    """One Optuna study. The constructor validates the workflow with every choice and bound of `space`."""

    def __init__(
        self, workflow: Workflow, overrides: FitOverrides, space: dict[str, Dimension], fold_count: int, store: RunStore
    ) -> None:
        self.workflow, self.overrides, self.space = workflow, overrides, space
        with open_workflow(workflow, store) as reader:
            tasks = [self._make_variant({key: value}).task for key in space for value in space[key].values]
            for task in tasks:
                check_task(task)
            segments = parse_segments(workflow.task["dataset"]["kwargs"]["segments"], reader.days)
            self.folds = make_validation_folds(segments, fold_count)
            self.data_version = _compute_data_version(self.folds)
            keys = [compute_training_key(task, self.data_version) for task in tasks]
        self.study_name = compute_digest(keys, [vars(dimension) for dimension in space.values()], fold_count)

    def _make_variant(self, options: dict[str, Any]) -> Workflow:
        workflow = self.workflow
        with workflow.use_import_paths():
            for option, value in options.items():
                workflow = set_option(workflow, option, value)
            return self.overrides.apply(workflow)

    def _start_trial(self, study: "optuna.Study") -> int:
        import optuna

        # A seed for each trial makes a resumed search equal to an uninterrupted one.
        study.sampler = optuna.samplers.TPESampler(seed=len(study.get_trials(deepcopy=False)))
        trial = study.ask()
        trial.set_user_attr("options", {key: self.space[key].suggest_value(trial, key) for key in self.space})
        return trial.number

    def _run_batch(self, study: "optuna.Study", numbers: list[int], executor: Executor, log_directory: Path) -> None:
        from optuna.trial import TrialState

        trials, jobs, submitted = study.get_trials(deepcopy=False), [], []
        for number in numbers:
            options = trials[number].user_attrs.get("options")
            known = next((t.value for t in trials if t.value is not None and t.user_attrs["options"] == options), None)
            # A repeated combination keeps its score. A trial that was interrupted while sampling has no options.
            if known is not None or options is None:
                study.tell(number, known, state=TrialState.FAIL if known is None else TrialState.COMPLETE)
                continue
            log_path = log_directory / f"{self.workflow.file_stem}-trial-{number + 1}.log"
            arguments = self._make_variant(options), self.folds, self.data_version
            jobs.append(Job.create(score_folds, *arguments, log_path=log_path))
            submitted.append(number)
        for index, result in executor.run_jobs(jobs):
            number = submitted[index]
            if result.error:
                study.tell(number, state=TrialState.FAIL)
                outcome = f"failed: {result.error} (see {jobs[index].log_path})"
            else:
                study.tell(number, float(np.mean(result.value)))
                outcome = f"Rank IC {np.mean(result.value):.4f} ({', '.join(f'{ic:.4f}' for ic in result.value)})"
            log_info(f"Trial {number + 1}, {_format_options(trials[number].user_attrs['options'])}: {outcome}")

    def run_trials(self, trial_count: int, executor: Executor, output_directory: Path) -> Workflow:
        """Run or resume the study until it has `trial_count` trials, write the best workflow, and return it."""
        import optuna

        if not 1 <= trial_count <= MAX_RUNS:
            raise InputError(f"--trials must be from 1 to {MAX_RUNS:,}; got {trial_count}.")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        (log_directory := output_directory / "logs").mkdir(parents=True, exist_ok=True)
        storage = f"sqlite:///{output_directory / 'search.db'}"
        study = optuna.create_study(
            storage=storage, study_name=self.study_name, direction="maximize", load_if_exists=True
        )
        periods = ", ".join("{:%F} to {:%F}".format(*fold["valid"]) for fold in self.folds)
        log_info(f"Searching {self.workflow.name} on {periods}")
        batch_size = executor.count_slots()
        interrupted = [trial.number for trial in study.trials if not trial.state.is_finished()]
        self._run_batch(study, interrupted, executor, log_directory)
        while (remaining := trial_count - len(study.get_trials(deepcopy=False))) > 0:
            numbers = [self._start_trial(study) for _ in range(min(batch_size, remaining))]
            self._run_batch(study, numbers, executor, log_directory)

        rows = [{"trial": t.number + 1, **t.user_attrs.get("options", {}), "Rank IC": t.value} for t in study.trials]
        write_csv(pd.DataFrame(rows), output_directory / f"{self.workflow.file_stem}_trials.csv")
        if all(row["Rank IC"] is None for row in rows):
            raise InputError(f"Every trial of {self.workflow.name} failed. See the logs in {log_directory}.")
        options = study.best_trial.user_attrs["options"]
        path = output_directory / f"{self.workflow.file_stem}_best.yaml"
        summary = f"Best of {len(rows)} trials, with a mean Rank IC of {study.best_value:.4f} on {periods}."
        save_workflow(self._make_variant(options), path, summary)
        log_info(f"{summary}\nWrote {path}, with {_format_options(options)}")
        return load_workflow(path)


def _format_options(options: dict[str, Any]) -> str:
    return " ".join(f"{option}={value}" for option, value in options.items())
