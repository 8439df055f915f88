from pathlib import Path

import numpy as np
import pytest
from qlib.contrib.model.linear import LinearModel

from qlib_film.experiments.run_store import RunStore
from qlib_film.production.monitor import monitor
from qlib_film.production.predict import predict
from qlib_film.production.promote import promote_run
from qlib_film.production.refit import refit
from qlib_film.production.runs import SOURCE_RUN_TAG
from qlib_film.tracking.fingerprint import TRAINING_TAG
from tests.helpers import make_film_dataset
from tests.production.helpers import HANDLER_OPTIONS, RIDGE


def test_a_refit_equals_a_fit_through_that_day_and_displaces_nothing(project):
    identity = refit("daily", date="2020-11-16")
    assert identity.training_dates[1] == "2020-11-16"
    segments = {"train": ("2019-01-01", "2020-11-16"), "test": ("2020-12-01", "2020-12-01")}
    dataset = make_film_dataset(segments, **HANDLER_OPTIONS | {"sampling": 1, "features": ["ret20", "turn20"]})
    model = LinearModel(**RIDGE["kwargs"])
    model.fit(dataset)
    expected = model.predict(dataset).droplevel("datetime")
    scores = predict("daily_refit", date="2020-12-01").ranking.set_index("instrument")["score"]
    np.testing.assert_allclose(scores, expected[scores.index], atol=1e-7)

    assert predict().identity.run_id == predict("daily").identity.run_id == project.daily.recorder.id
    # With an equal training key, `compare` would reuse the refit for the test period that it was trained on.
    client = RunStore("mlflow.db").client
    assert client.get_run(identity.run_id).data.tags[TRAINING_TAG] != project.daily.recorder.list_tags()[TRAINING_TAG]


def test_a_refit_of_a_refit_keeps_the_original_backtest(project):
    promote_run(refit("daily", date="2020-11-16").run_id)
    identity = refit()
    assert (identity.variant, identity.experiment) == ("refit=2020-12-31", "daily")
    assert RunStore("mlflow.db").client.get_run(identity.run_id).data.tags[SOURCE_RUN_TAG] == project.daily.recorder.id
    assert monitor(date="2020-12-31").predictions[0].last_fitted_date == "2020-11-16"


@pytest.mark.parametrize("experiment", ["blend", "rolling"])
def test_a_run_of_an_earlier_release_can_be_refitted(release_project, experiment):
    before = predict(experiment).ranking.set_index("instrument")["score"]
    after = predict(refit(experiment).run_id, cash=1e6, output_directory=".").ranking.set_index("instrument")["score"]
    assert set(after.index) == set(before.index) and not np.allclose(after, before[after.index])
    assert Path("orders_2020-12-31.csv").read_text().count("entry") == 5
