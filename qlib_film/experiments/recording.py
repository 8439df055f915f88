"""Record a run as `qrun` does, around a model that the caller fits or loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlflow.entities import RunTag
from qlib.utils import flatten_dict
from qlib.workflow import R
from qlib.workflow.recorder import Recorder


@contextmanager
def record_run(experiment: str, name: str, config: dict[str, Any], tags: dict[str, str]) -> Iterator[Recorder]:
    """Start a run with the task, config and identity of `config`. Call `RunStore.init_qlib` first.

    Unlike `R.start`, this also marks the run as failed after KeyboardInterrupt.
    """
    R.start_exp(experiment_name=experiment, recorder_name=name)
    try:
        recorder = R.get_recorder()
        recorder.client.log_batch(recorder.id, tags=[RunTag(key, value) for key, value in tags.items()])
        recorder.log_params(**flatten_dict(config["task"]))
        recorder.save_objects(task=config["task"], config=config)
        yield recorder
    except BaseException:
        R.end_exp(Recorder.STATUS_FA)
        raise
    R.end_exp(Recorder.STATUS_FI)


def save_model(recorder: Recorder, model: Any, dataset: Any) -> None:
    """Save a fitted model and its dataset, without data, under Qlib's artifact names."""
    dataset.config(dump_all=False, recursive=True)
    recorder.save_objects(**{"params.pkl": model, "dataset": dataset})
