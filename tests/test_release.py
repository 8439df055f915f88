"""A project recorded by release 0.2.0 opens with the same scores."""

import pickle
from pathlib import Path

import pandas as pd
import pytest

from qlib_film.cli import main
from qlib_film.experiments.run_store import RunStore

EXPERIMENTS = ["fusion", "factor", "blend", "rolling"]


def run_cli(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(arguments))
    assert exit_info.value.code == 0


def read_scores(path):
    return pd.read_csv(path, index_col="instrument")["score"].sort_index()


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_predict_gives_the_scores_of_the_release(release_project, experiment):
    run_cli("predict", experiment, "--date", "2020-12-31")
    expected = read_scores(f"expected/{experiment}/ranking_2020-12-31.csv")
    pd.testing.assert_series_equal(read_scores("ranking_2020-12-31.csv"), expected, atol=1e-5)

    recorder = RunStore("mlflow.db").find([experiment])[0].recorder
    recorded = pickle.loads(Path(recorder.artifact_uri, "pred.pkl").read_bytes()).iloc[:, 0]
    run_cli("predict", experiment, "--date", "2020-07-31")
    expected = recorded.xs(pd.Timestamp("2020-07-31"), level="datetime").sort_index()
    assert read_scores("ranking_2020-07-31.csv").to_dict() == pytest.approx(expected.to_dict(), abs=1e-5)


def test_report_opens_every_run(release_project):
    run_cli("report", "--out", "report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert all(f"<th>{experiment}" in page for experiment in EXPERIMENTS)
