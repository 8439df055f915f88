"""Variants of a workflow: other options, other seeds, or walk-forward fitting."""

import copy
import inspect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.experiments.workflows import Workflow, load_workflow, parse_yaml
from qlib_film.models.members import is_lightgbm_class, is_xgboost_class, list_option_names
from qlib_film.models.rolling import Rolling
from qlib_film.qlib_adapter import resolve_config

MAX_RUNS = 10_000
_SECTIONS = {
    "model": "task.model.kwargs",
    "handler": "task.dataset.kwargs.handler.kwargs",
    "segments": "task.dataset.kwargs.segments",
    "ranking": "task.ranking",
    "strategy": "task.portfolio.strategy.kwargs",
    "backtest": "task.portfolio.backtest",
    "exchange": "task.portfolio.backtest.exchange_kwargs",
    "task": "task",
}
_XGBOOST_ALIASES = ("alpha", "eta", "lambda", "min_split_loss", "nthread")


def split_option(option: str) -> tuple[str, str]:
    """Return the section and the path within it. A bare name belongs to the model."""
    section, _, path = (option if "." in option else f"model.{option}").partition(".")
    if section not in _SECTIONS:
        raise make_unknown_name_error(f"section in {option}:", section, _SECTIONS)
    return section, path


def get_base_model_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of the model that a Rolling fits, or `config` itself for any other model."""
    cls, arguments = resolve_config(config)
    return arguments.get("model", {}) if issubclass(cls, Rolling) else config


def _check_model_option(workflow: Workflow, config: dict[str, Any], name: str) -> None:
    """Qlib's models accept any keyword, so a misspelt option would have no effect. Ours validate their own."""
    cls, arguments = resolve_config(config)
    known = {*arguments, *inspect.signature(cls).parameters, "seed"}
    if name in known or list_option_names(cls):
        return
    if is_lightgbm_class(cls):
        from lightgbm.basic import _ConfigAliases

        known |= _ConfigAliases.get_by_alias(*_ConfigAliases._get_all_param_aliases())
    elif is_xgboost_class(cls):
        from xgboost import XGBRegressor

        known |= {*XGBRegressor().get_xgb_params(), *_XGBOOST_ALIASES}
    if name not in known:
        raise make_unknown_name_error(f"option of {workflow.name}'s model:", name, known - {"kwargs"})


def _make_variant(workflow: Workflow, config: dict[str, Any], description: str) -> Workflow:
    if config == workflow.config:
        return workflow
    return replace(workflow, config=config, variant=f"{workflow.variant} {description}".strip())


def set_option(workflow: Workflow, option: str, value: Any) -> Workflow:
    """Return a variant with one option changed. A model option that a Rolling lacks goes to the model inside it."""
    section, path = split_option(option)
    config = copy.deepcopy(workflow.config)
    node: Any = config
    *parents, leaf = f"{_SECTIONS[section]}.{path}".split(".")
    if section == "model":
        model = config["task"]["model"]
        if path.partition(".")[0] not in list_option_names(Rolling):
            model = get_base_model_config(model)
        if "." not in path:
            _check_model_option(workflow, model, path)
        node, parents = model, ["kwargs", *path.split(".")[:-1]]
    for key in parents:
        node = node.setdefault(key, {}) if key == "kwargs" else node.get(key)
        if not isinstance(node, dict):
            raise InputError(f"Option {option} does not fit {workflow.name}, which has no section {key!r} there.")
    node[leaf] = value
    return _make_variant(workflow, config, f"{option}={value}")


def _make_wrapper_config(class_name: str, **options: Any) -> dict[str, Any]:
    return {"class": class_name, "module_path": "qlib_film.models", "kwargs": options}


def _set_seeds(workflow: Workflow, seeds: list[int]) -> Workflow:
    """Our models are ensembles over seeds already. Any other model becomes a Blend with one member for each seed."""
    config = copy.deepcopy(workflow.config)
    model = get_base_model_config(config["task"]["model"])
    cls, arguments = resolve_config(model)
    if list_option_names(cls):
        model["kwargs"] = arguments | {"seeds": seeds}
    elif len(seeds) == 1:
        model["kwargs"] = arguments | {"seed": seeds[0]}
    else:
        members = {str(seed): model | {"kwargs": arguments | {"seed": seed}} for seed in seeds}
        model.clear()
        model |= _make_wrapper_config("Blend", members=members)
    return _make_variant(workflow, config, f"seeds={','.join(map(str, seeds))}")


@dataclass(frozen=True)
class FitOverrides:
    """The `--seeds` and `--rolling` options, which apply to every workflow."""

    seeds: Sequence[int | str] | None = None
    months: int | None = None
    sliding: bool = False
    train_to_start: bool = False

    def __post_init__(self) -> None:
        if (self.sliding or self.train_to_start) and not self.months:
            raise InputError(f"{'--sliding' if self.sliding else '--train-to-start'} needs --rolling MONTHS.")
        if not all(str(seed).isdecimal() for seed in self.seeds or ()):
            raise InputError(f"--seeds takes non-negative integers, as in --seeds 42,123; got {self.seeds}.")

    def apply(self, workflow: Workflow) -> Workflow:
        if self.seeds:
            workflow = _set_seeds(workflow, [int(seed) for seed in self.seeds])
        if not self.months:
            return workflow
        model, flags = workflow.task["model"], [name for name in ("sliding", "train_to_start") if getattr(self, name)]
        options = {"model": model, "sliding": False} if get_base_model_config(model) is model else model["kwargs"]
        rolling = _make_wrapper_config("Rolling", **options | {"months": self.months} | dict.fromkeys(flags, True))
        config = workflow.config | {"task": workflow.task | {"model": rolling}}
        return _make_variant(workflow, config, " ".join([f"rolling={self.months}", *flags]))


def parse_assignment(text: str, flag: str) -> tuple[str, str]:
    option, _, values = (part.strip() for part in text.partition("="))
    if not option or not values:
        raise InputError(f"Write {flag} as OPTION=VALUE or OPTION=A,B, not {text!r}.")
    return option, values


def expand_grid(paths: Sequence[Path], grid: Sequence[str]) -> list[Workflow]:
    """Return each workflow with each combination of the `--set` values in `grid`."""
    assignments = [parse_assignment(text, "--set") for text in grid]
    axes = [[(key, value) for value in parse_yaml(f"[{text}]", f"--set {key}={text}")] for key, text in assignments]
    loaded = {workflow.path: workflow for workflow in map(load_workflow, paths)}
    if (run_count := len(loaded) * math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"This grid has {run_count:,} runs; the limit is {MAX_RUNS:,}. Make it smaller.")
    stems, expanded = [path.stem for path in loaded], {}
    for path, original in loaded.items():
        base_name = f"{path.parent.name}/{path.stem}" if stems.count(path.stem) > 1 else path.stem
        with original.use_import_paths():
            for choices in itertools.product(*axes):
                workflow = replace(original, name=base_name)
                for option, value in choices:
                    workflow = set_option(workflow, option, value)
                name = " ".join([base_name, *(f"{option}={value}" for option, value in choices)])
                expanded[name] = replace(workflow, name=name)
    return list(expanded.values())
