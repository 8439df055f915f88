"""A run records its data and the user's source code, and is loaded only with that code."""

import hashlib
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from qlib.model.trainer import task_train
from qlib.workflow.recorder import MLflowRecorder

from qlib_film.data.convert import convert
from qlib_film.errors import InputError
from qlib_film.experiments.recording import record_run
from qlib_film.experiments.run_store import RunStore
from qlib_film.handlers.film import FilmOptions
from qlib_film.tracking.cache import get_checkpoint_path
from qlib_film.tracking.fingerprint import TASK_TAG, TRAINING_TAG, compute_digest, compute_run_tags
from qlib_film.tracking.identity import VARIANT_TAG
from qlib_film.tracking.sources import find_user_modules
from tests.helpers import SHORT_SEGMENTS, convert_tables, make_bars

USER_MODEL = """
from qlib.model.base import Model
from user_parts.scale import FACTOR

class Scaled(Model):
    def fit(self, dataset):
        pass

    def predict(self, dataset, segment="test"):
        return FACTOR * dataset.prepare(segment, "feature").iloc[:, 0]
"""
HANDLER = {
    "class": "FilmHandler",
    "module_path": "qlib_film.handlers",
    "kwargs": {"start_time": "2016-01-01", "end_time": "2016-06-30", "window": 2, "sampling": 5, "horizon": 2},
}


def make_task(module_path="user_model", records=()):
    dataset = {"handler": HANDLER, "segments": SHORT_SEGMENTS}
    return {
        "model": {"class": "Scaled", "module_path": module_path},
        "dataset": {"class": "PanelDataset", "module_path": "qlib_film.handlers", "kwargs": dataset},
        "record": list(records),
    }


def unload_user_modules():
    for name in [name for name in sys.modules if name.startswith(("user_", "workflowsuser_"))]:
        del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(Path.cwd()))]


@pytest.fixture(autouse=True)
def user_code(isolate_home, monkeypatch):
    Path("workflows/user_parts").mkdir(parents=True)
    Path("workflows/user_model.py").write_text(USER_MODEL)
    Path("workflows/user_parts/__init__.py").write_text("")
    Path("workflows/user_parts/scale.py").write_text("from .base import FACTOR\n")
    Path("workflows/user_parts/base.py").write_text("import numpy\nFACTOR = 2\n")
    monkeypatch.syspath_prepend(Path("workflows").resolve())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    unload_user_modules()


def test_user_modules_are_found_transitively_without_importing_them():
    config = {"encoder": "user_model.Scaled", "other": ["qlib_film.nn.X", "torch.nn.GRU", "os.path", "a.b", "v1.0"]}
    names = [module.name for module in find_user_modules(config)]
    assert names == ["user_model", "user_parts", "user_parts.base", "user_parts.scale"]
    assert "user_model" not in sys.modules


def test_tags_depend_on_code_but_not_on_comments(reader):
    Path("workflows/user_record.py").write_text("LIMIT = 1\n")
    task = make_task(records=[{"class": "Record", "module_path": "user_record"}])
    original = compute_run_tags(task, "v1")
    Path("workflows/user_parts/base.py").write_text("import numpy  # unused\n\nFACTOR   = 2\n")
    assert compute_run_tags(task, "v1") == original != compute_run_tags(task, "v2")
    Path("workflows/user_record.py").write_text("LIMIT = 2\n")
    new_record = compute_run_tags(task, "v1")
    assert new_record[TRAINING_TAG] == original[TRAINING_TAG] and new_record[TASK_TAG] != original[TASK_TAG]
    Path("workflows/user_parts/base.py").write_text("FACTOR = -2\n")
    assert compute_run_tags(task, "v1")[TRAINING_TAG] != original[TRAINING_TAG]


def test_a_digest_depends_on_values_and_feature_order_only():
    def make_objects(name="gap", scale=1.0):
        options = FilmOptions(extra_features={name: "$open"}, window=5)
        return [options, range(3, 9), {"b", "a"}, np.full(3, scale), pd.Series([1.0], ["x"]), re.compile("a"), np.log]

    digest = compute_digest(make_objects())
    assert digest == compute_digest(pickle.loads(pickle.dumps(make_objects("".join(["g", "ap"])))))
    assert compute_digest(make_objects(scale=2.0)) != digest != compute_digest(make_objects("open"))
    # Pinned, since another process must compute the same key.
    assert compute_digest(range(3, 9), {"b", "a"}) == hashlib.sha256(b'["range(3, 9)", ["a", "b"]]').hexdigest()[:32]
    forward, backward = {"a": "$open", "b": "$close"}, {"b": "$close", "a": "$open"}
    assert compute_digest({"kwargs": forward}) == compute_digest({"kwargs": backward})
    assert compute_digest({"extra_features": forward}) != compute_digest({"extra_features": backward})


@pytest.mark.parametrize("module_path", ["user_model", "workflows/user_model.py"])
def test_a_run_loads_only_with_its_own_code(reader, module_path):
    run_id = task_train(make_task(module_path), "own").id
    store = RunStore("mlflow.db")

    def load_scores():
        unload_user_modules()
        loaded = store.load_run(store.find(["own"])[0])
        return loaded, loaded.model.predict(loaded.dataset)

    loaded, scores = load_scores()
    assert scores.equals(2 * loaded.dataset.prepare("test", "feature").iloc[:, 0])
    assert str(loaded.identity) == (
        f"Run {run_id} of own, the workflow's own run, trained on 2016-01-04 to 2016-03-31, "
        f"data in {reader.root} (version {reader.compute_fingerprint()[:12]})"
    )
    Path("workflows/user_parts/base.py").write_text("import numpy\nFACTOR = -2\n")
    with pytest.raises(InputError, match=r"base\.py has changed since run"):
        load_scores()
    shutil.rmtree("workflows")
    assert load_scores()[1].equals(scores)


def test_a_run_without_recorded_sources_finds_modules_beside_its_workflow(reader):
    config = {"task": make_task(), "sys": {"rel_path": ["."]}, "qlib_init": {"provider_uri": str(reader.root)}}
    recorder = task_train(config["task"], "released")
    recorder.save_objects(config=config)
    recorder.delete_tags(*(tag for tag in recorder.list_tags() if tag.startswith("qlib_film.")))
    unload_user_modules()
    store = RunStore("mlflow.db")
    loaded = store.load_run(store.find(["released"])[0])
    assert type(loaded.model).__name__ == "Scaled" and loaded.identity.data_version is None


def test_a_run_loads_where_qlib_restricts_pickles(reader, monkeypatch):
    task_train(make_task(), "own")

    def load_object(self, name, trusted=False):
        if not trusted:
            raise pickle.UnpicklingError("Forbidden class")
        return pickle.loads(Path(self.download_artifact(name)).read_bytes())

    monkeypatch.setattr(MLflowRecorder, "load_object", load_object)
    store = RunStore("mlflow.db")
    assert type(store.load_run(store.find(["own"])[0]).model).__name__ == "Scaled"


def test_an_experiment_name_never_means_a_variant(reader):
    def record(experiment, name, tags):
        with record_run(experiment, name, {"task": make_task()}, tags) as recorder:
            return recorder.id

    own_id = record("w", "w", {})
    variant_id = record("w", "w fusion=none", {VARIANT_TAG: "fusion=none"})
    record("grid", "grid lr=1", {VARIANT_TAG: "lr=1"})
    store = RunStore("mlflow.db")
    released_id = store.client.create_run(store.client.get_experiment_by_name("w").experiment_id, run_name="w lr=2")
    store.client.set_terminated(released_id.info.run_id)

    assert [run.recorder.id for run in store.find(["w", "w fusion=none"])] == [own_id, variant_id]
    assert [run.name for run in store.find([])] == ["w", "grid lr=1"]
    assert [store.get_identity(run).variant for run in store.find([variant_id, "w lr=2"])] == ["fusion=none", "lr=2"]
    with pytest.raises(InputError, match=r"only variants.*'grid lr=1'"):
        store.find(["grid"])


def test_checkpoints_outlive_an_interrupted_run_but_not_a_finished_one(reader):
    config = {"task": make_task()}
    assert get_checkpoint_path("network") is None
    with pytest.raises(KeyboardInterrupt), record_run("w", "w", config, {}):
        path = get_checkpoint_path("network")
        path.write_text("epoch 1")
        raise KeyboardInterrupt
    assert not RunStore("mlflow.db").list_finished_runs()
    with record_run("w", "w", {"task": make_task("workflows/user_model.py")}, {}):
        assert not get_checkpoint_path("network").exists()
    with record_run("w", "w", config, {}) as recorder:
        assert get_checkpoint_path("network").read_text() == "epoch 1" and not get_checkpoint_path("other").exists()
        recorder.save_objects(**{"params.pkl": None})
    assert not path.parent.exists()


def test_a_run_fails_if_its_data_changes():
    bars = {"old": make_bars("sh.600000", [10, 11], "2020-01-08"), "new": make_bars("sh.600000", [9, 9, 10, 11])}
    convert_tables(bars=bars["old"])
    with pytest.raises(InputError, match="changed"), record_run("w", "w", {"task": make_task()}, {}):
        bars["new"].write_csv("qlib_files/bars.csv")
        convert("qlib_files", "qlib")
    assert not RunStore("mlflow.db").list_finished_runs()


def test_batched_metrics_keep_every_step(reader):
    with record_run("w", "w", {"task": make_task()}, {}) as recorder:
        for step in range(1200):
            recorder.log_metrics(step=step, loss=step / 2)
    history = recorder.client.get_metric_history(recorder.id, "loss")
    assert sorted((metric.step, metric.value) for metric in history) == [(step, step / 2) for step in range(1200)]


def test_two_processes_create_one_store_together():
    program = """
import multiprocessing, qlib
import mlflow.store.tracking.sqlalchemy_store
from qlib_film.recorder import ExpManager

def start(barrier):
    barrier.wait()
    ExpManager("sqlite:///new.db", "test").get_exp(experiment_name="shared")

context = multiprocessing.get_context("fork")
barrier = context.Barrier(2)
qlib.config.C.exp_manager = {}
processes = [context.Process(target=start, args=[barrier]) for _ in range(2)]
[process.start() for process in processes]
[process.join() for process in processes]
print([process.exitcode for process in processes])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "[0, 0]", done.stderr[-2000:]
