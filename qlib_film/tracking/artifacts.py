"""Text artifacts, metrics and the saved config of a run."""

import math
import pickle
import re
import tempfile
from pathlib import Path
from typing import Any

from qlib.workflow.recorder import Recorder


class _SkippedObject:
    """Accepts whatever a pickle passes to construct or fill an object, and keeps none of it."""

    def _discard(self, *arguments: Any, **options: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = _discard


class _ConfigUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_plain = module.partition(".")[0] in ("datetime", "pathlib")
        return super().find_class(module, name) if is_plain else _SkippedObject


def load_plain_config(recorder: Recorder) -> dict[str, Any]:
    """Return the workflow that `qrun` saved, with a placeholder for every object that YAML cannot express.

    Qlib saves it with the fitted model and the dataset inside, whose classes are slow or impossible to import.
    """
    with Path(recorder.download_artifact("config")).open("rb") as file:
        return _ConfigUnpickler(file).load()


def save_text(recorder: Recorder, name: str, text: str, artifact_path: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, name)
        path.write_text(text, encoding="utf-8")
        recorder.log_artifact(str(path), artifact_path)


def log_metrics(recorder: Recorder, values: dict[str, float], prefix: str = "") -> None:
    """Log the finite `values` under sanitised names: one name that MLflow rejects silently stops all later logging."""
    names = {name: re.sub(r"[^\w\- .]|\.{2,}", "_", prefix + name)[:200] for name in values}
    recorder.log_metrics(**{names[name]: float(value) for name, value in values.items() if math.isfinite(value)})
