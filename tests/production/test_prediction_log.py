from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from qlib_film.errors import InputError
from qlib_film.production.prediction_log import LoggedPrediction, PredictionLog, PredictionMetadata

METADATA = PredictionMetadata("2020-12-30", "run", 1, "2019-12-31", (0, 5), "month_end", {"close": {"coverage": 1.0}})
LOG = PredictionLog(Path("log"))


def append_scores(scores, **changes):
    return LOG.append_prediction(LoggedPrediction(replace(METADATA, **changes), pd.Series(scores, ["A", "B"], "f4")))


def test_a_logged_prediction_is_never_rewritten():
    path = append_scores([0.1, 0.2])
    content = path.read_bytes()
    assert append_scores([0.1, 0.2], created_at="later") == path
    assert append_scores([0.5, 0.25]).name == "2020-12-30_0002.parquet"
    append_scores([1, 2], date="2020-12-31")
    assert path.read_bytes() == content

    (latest,) = LOG.read_predictions("2020-12-30")
    assert (latest.metadata, latest.scores.to_dict()) == (METADATA, {"A": 0.5, "B": 0.25})
    assert len(LOG.read_predictions("2020-12-31")) == 2


def test_damaged_and_newer_files_are_refused_by_name():
    path = append_scores([1, 2], format=99)
    with pytest.raises(InputError, match="written by a newer qlib_film"):
        LOG.read_predictions("2021")
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InputError, match=r"2020-12-30_0001\.parquet is not a logged prediction"):
        LOG.read_predictions("2021")
