"""Read and write workflow files as `qrun` reads them."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Template, TemplateError
from qlib.cli.run import get_path_list, sys_config
from qlib.utils.data import update_config
from ruamel.yaml import YAML, YAMLError

from qlib_film.errors import InputError, make_unknown_name_error

_MAX_FILE_STEM_LENGTH = 120


@dataclass(frozen=True)
class Workflow:
    """`variant` describes how `config` differs from the file at `path`, and is empty if it does not."""

    name: str
    path: Path
    config: dict[str, Any]
    variant: str = ""

    @property
    def task(self) -> dict[str, Any]:
        return self.config["task"]

    @property
    def experiment(self) -> str:
        return self.config.get("experiment_name", self.path.stem)

    @property
    def run_name(self) -> str:
        """The name in the recorder, which for a variant is never the workflow's own."""
        return f"{self.name} {self.variant}" if self.variant and "=" not in self.name else self.name

    @property
    def file_stem(self) -> str:
        return re.sub(r"[^\w.=-]+", "_", self.name)[:_MAX_FILE_STEM_LENGTH]

    @contextmanager
    def use_import_paths(self) -> Iterator[None]:
        """Apply the `sys` section, then undo it and its imports: another workflow may use the same module names."""
        original_paths, original_modules = list(sys.path), set(sys.modules)
        sys_config(self.config, self.path)
        added = {Path(entry).resolve() for entry in sys.path[len(original_paths) :] if entry not in original_paths}
        try:
            yield
        finally:
            sys.path[:] = original_paths
            for name in sys.modules.keys() - original_modules if added else ():
                file, top_level = getattr(sys.modules[name], "__file__", None), name.partition(".")[0]
                roots = [directory / stem for directory in added for stem in (top_level, f"{top_level}.py")]
                if isinstance(file, str) and any(Path(file).resolve().is_relative_to(root) for root in roots):
                    del sys.modules[name]


def parse_yaml(text: str, source: object) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None


def load_workflow(path: Path) -> Workflow:
    if not path.is_file():
        raise make_unknown_name_error("workflow", str(path), map(str, path.parent.glob("*.y*ml")))
    try:
        config = parse_yaml(Template(path.read_text(encoding="utf-8")).render(os.environ), path)
    except TemplateError as error:
        raise InputError(f"{path} is not a valid template: {error}") from None
    if isinstance(config, dict) and (base := config.get("BASE_CONFIG_PATH")):
        base = Path(base) if Path(base).exists() else path.parent / base
        config = update_config(parse_yaml(base.read_text(encoding="utf-8"), base), config)
    if not isinstance(config, dict) or not {"model", "dataset"} <= set(config.get("task") or ()):
        raise InputError(f"{path} is no workflow: it needs a task with a model and a dataset.")
    settings = config.setdefault("qlib_init", {})
    # Qlib's examples name a data directory that many users lack.
    directory = settings.get("provider_uri", "~/.qlib/qlib_data/cn_data")
    if isinstance(directory, str):
        directory = directory if Path(directory).expanduser().exists() else os.environ.get("QLIB_DATA", directory)
        settings["provider_uri"] = str(Path(directory).expanduser().resolve())
    return Workflow(path.stem, path.resolve(), config)


def save_workflow(workflow: Workflow, path: Path, comment: str) -> None:
    """Write a self-contained workflow file, whose experiment is named after `path`."""
    config = {key: value for key, value in workflow.config.items() if key != "BASE_CONFIG_PATH"}
    config["experiment_name"] = path.stem
    if section := config.get("sys"):
        relative = [str((workflow.path.parent / item).resolve()) for item in get_path_list(section.get("rel_path", []))]
        config["sys"] = {"path": [*get_path_list(section.get("path", [])), *relative]}
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    with path.open("w", encoding="utf-8") as file:
        file.write(f"# {comment}\n")
        yaml.dump(config, file)
