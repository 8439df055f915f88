"""The daily commands, timed as whole processes, with FiLM-TCN as the live model."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from qlib_film.market.reader import QlibDataReader
from qlib_film.production.prediction_log import LoggedPrediction, PredictionLog
from speed.inputs import Inputs, Stopwatch

LOGGED_DAY_COUNT = 120
# The length of training does not affect these timings.
_WORKFLOW = """
BASE_CONFIG_PATH: handlers/csi_all.yaml
experiment_name: speed
qlib_init: {{provider_uri: {directory}}}
task:
  model: {{class: FusionRanker, module_path: qlib_film.models, kwargs: {{encoder: tcn, fusion: film, n_epochs: 1}}}}
  dataset:
    kwargs:
      handler: {{kwargs: {{start_time: {0}}}}}
      segments: {{train: [{0}, {1}], valid: [{2}, {3}], test: [{4}, {5}]}}
  record:
    - {{class: SignalRecord, module_path: qlib.workflow.record_temp}}
    - {{class: PortAnaRecord, module_path: qlib_film.evaluation, kwargs: {{config: <portfolio>}}}}
"""


def _run_command(project: Path, program: str, *arguments: object) -> None:
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    process = subprocess.run(command, cwd=project, capture_output=True, text=True)
    # `monitor` exits with 3 on an alert, which a barely trained model may cause.
    if process.returncode not in (0, 3):
        raise RuntimeError(f"{' '.join(command)} failed: {process.stderr}")


def _prepare_project(inputs: Inputs) -> tuple[Path, np.ndarray]:
    """Train and promote a model once, and write the holdings of its portfolio. Return the project and the calendar."""
    project, days = (
        inputs.qlib_directory.with_name(f"{inputs.qlib_directory.name}_project"),
        QlibDataReader(inputs.qlib_directory).days,
    )
    if not (project / "holdings.csv").exists():
        shutil.rmtree(project, ignore_errors=True)
        project.mkdir()
        dates = days[[-300, -241, -240, -181, -180, -1]]
        (project / "speed.yaml").write_text(_WORKFLOW.format(*dates, directory=inputs.qlib_directory))
        _run_command(project, "qlib-film", "init")
        _run_command(project, "qrun", "speed.yaml")
        _run_command(project, "qlib-film", "promote", "speed")
        _run_command(project, "qlib-film", "predict", "--date", days[-21], "--cash", 1e8)
        orders = pd.read_csv(project / f"orders_{days[-21]}.csv").rename(columns={"instrument": "code"})
        orders.groupby("code")["shares"].sum().to_csv(project / "holdings.csv")
    return project, days


def predict_ours(inputs: Inputs, watch: Stopwatch) -> None:
    """Rank the last day, log it, and rebalance a portfolio of a fifth of the market."""
    project, days = _prepare_project(inputs)
    shutil.rmtree(project / "predictions", ignore_errors=True)
    with watch:
        _run_command(project, "qlib-film", "predict", "--date", days[-1], "--holdings", "holdings.csv", "--rebalance")


def monitor_ours(inputs: Inputs, watch: Stopwatch) -> None:
    """Monitor LOGGED_DAY_COUNT days, whose predictions are noisy copies of the last day's."""
    predict_ours(inputs, Stopwatch())
    project, days = _prepare_project(inputs)
    log, random = PredictionLog(project / "predictions/live"), np.random.default_rng(0)
    (latest,) = log.read_predictions(str(days[-1]))
    for date in days[-LOGGED_DAY_COUNT:-1]:
        scores = latest.scores + random.normal(0, latest.scores.std(), len(latest.scores))
        log.append_prediction(LoggedPrediction(replace(latest.metadata, date=str(date)), scores))
    with watch:
        _run_command(project, "qlib-film", "monitor", "--date", days[-1])
