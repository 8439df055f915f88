"""What a run records about itself: its data directory and version, its variant, and the user's source code."""

import importlib
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlflow.entities import RunTag
from qlib.workflow.recorder import Recorder

from qlib_film.errors import InputError
from qlib_film.qlib_adapter import get_active_reader
from qlib_film.tracking.fingerprint import compute_run_tags, find_training_modules
from qlib_film.tracking.sources import SourceModule, find_user_modules, locate_modules

DATA_DIRECTORY_TAG, DATA_VERSION_TAG = "qlib_film.data_directory", "qlib_film.data_version"
VERSION_TAG, VARIANT_TAG = "qlib_film.version", "qlib_film.variant"
# One tag for each of the user's modules, with its path as the value. Scores depend on those with the first prefix.
_TRAINING_MODULE_PREFIX, _RECORD_MODULE_PREFIX = "qlib_film.module.", "qlib_film.record_module."
_SOURCE_ARTIFACTS = "sources"


@dataclass(frozen=True)
class RunIdentity:
    """`variant` is empty for a workflow's own run. `data_version` is None for a run that did not record it."""

    run_id: str
    experiment: str
    variant: str
    training_dates: tuple[str, str] | None
    data_directory: Path | None
    data_version: str | None

    def __str__(self) -> str:
        parts = [
            f"Run {self.run_id} of {self.experiment}",
            f"variant {self.variant}" if self.variant else "the workflow's own run",
        ]
        if self.training_dates:
            parts.append("trained on {} to {}".format(*self.training_dates))
        if self.data_directory:
            data_version = f" (version {self.data_version[:12]})" if self.data_version else ""
            parts.append(f"data in {self.data_directory}{data_version}")
        return ", ".join(parts)


def record_identity(recorder: Recorder, task: dict[str, Any]) -> None:
    """Tag the run with its data and fingerprints, and store the source of the user's modules."""
    reader = get_active_reader()
    data_version = reader.compute_fingerprint()
    tags = compute_run_tags(task, data_version) | {
        DATA_DIRECTORY_TAG: str(reader.root.resolve()),
        DATA_VERSION_TAG: data_version,
        VERSION_TAG: version("qlib_film"),
    }
    modules = dict.fromkeys(find_user_modules(task), _RECORD_MODULE_PREFIX)
    for module, prefix in (modules | dict.fromkeys(find_training_modules(task), _TRAINING_MODULE_PREFIX)).items():
        tags[prefix + module.name] = str(module.path)
        recorder.client.log_text(recorder.id, module.text, f"{_SOURCE_ARTIFACTS}/{module.relative_path.as_posix()}")
    recorder.client.log_batch(recorder.id, tags=[RunTag(name, value) for name, value in tags.items()])


def restore_user_modules(recorder: Recorder, *, check: bool = True) -> None:
    """Make a run's modules importable: from their recorded paths or, where those are gone, from the run's copies.

    With `check`, raise InputError if a module that the scores depend on differs from the run's copy.
    """
    paths = {
        (prefix, tag.removeprefix(prefix)): Path(path)
        for tag, path in recorder.list_tags().items()
        for prefix in (_TRAINING_MODULE_PREFIX, _RECORD_MODULE_PREFIX)
        if tag.startswith(prefix)
    }
    if not paths:
        return
    copies = Path(recorder.download_artifact(_SOURCE_ARTIFACTS))
    modules = {key: SourceModule(key[1], path, "") for key, path in paths.items()}
    roots = [module.import_root for module in modules.values() if module.path.is_file()]
    sys.path.extend(entry for entry in dict.fromkeys(map(str, [*roots, copies])) if entry not in sys.path)
    importlib.invalidate_caches()
    for (prefix, name), module in modules.items():
        if not check or prefix != _TRAINING_MODULE_PREFIX:
            continue
        recorded = SourceModule.read(name, copies / module.relative_path)
        for path in filter(Path.is_file, {module.path, dict(locate_modules(name)).get(name, module.path)}):
            if SourceModule.read(name, path).normalise_code() != recorded.normalise_code():
                raise InputError(
                    f"{path} has changed since run {recorder.id} was trained, so the saved model does not match it. "
                    f"Train the workflow again, or restore the run's copy, {recorded.path}."
                )
