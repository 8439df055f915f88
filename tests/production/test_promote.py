import pytest
from mlflow import MlflowClient

from qlib_film.errors import InputError
from qlib_film.experiments.run_store import RunStore
from qlib_film.production.promote import list_promotions, promote_run
from qlib_film.production.runs import select_run
from tests.production.helpers import make_task, record_task, run_cli


def get_selected_run_id(name=None):
    return select_run(RunStore("mlflow.db"), name)[0].recorder.id


def test_newer_runs_do_not_displace_the_live_model(project, market_directory):
    assert get_selected_run_id() == project.daily.recorder.id
    assert run_cli("promote", "monthly") == 0
    newer = record_task("monthly", make_task() | {"record": []}, market_directory).recorder.id
    assert {get_selected_run_id(name) for name in (None, "live", "monthly")} == {project.monthly.recorder.id}
    assert get_selected_run_id(newer) == newer
    assert get_selected_run_id("daily") == project.daily.recorder.id

    assert run_cli("promote", "monthly") == 0
    assert (
        get_selected_run_id() == MlflowClient("sqlite:///mlflow.db").get_model_version_by_alias("live", "live").run_id
    )
    assert get_selected_run_id() == newer


def test_rollback_returns_to_the_version_that_was_replaced(project):
    for name in ("monthly", "monthly", "daily"):
        promote_run(name)
    assert run_cli("promote", "--rollback") == 0
    assert get_selected_run_id() == project.monthly.recorder.id
    # Version 3 replaces version 1, so its rollback skips version 2.
    promote_run("daily")
    assert run_cli("promote", "--rollback") == 0
    assert list_promotions()[["version", "status", "run"]].values.tolist() == [
        [1, "live", "monthly"],
        [2, "", "daily"],
        [3, "", "daily"],
    ]
    assert "replaced no other" in run_cli("promote", "--rollback")


def test_each_portfolio_has_its_own_live_model(project):
    promote_run("monthly", "first")
    assert get_selected_run_id() == project.monthly.recorder.id
    promote_run("daily", "second")
    assert get_selected_run_id("second") == project.daily.recorder.id
    with pytest.raises(InputError, match="Several models are live: first, second"):
        get_selected_run_id()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["promote"], "No run is promoted as 'live'"),
        (["monitor"], "No run is promoted as 'live'"),
        (["promote", "montly"], "Did you mean 'monthly'"),
        (["promote", "daily", "--as", "../it's"], "is not valid"),
        (["promote", "daily", "--rollback"], "either RUN or --rollback"),
    ],
)
def test_bad_input_is_named(project, arguments, message):
    assert message in run_cli(*arguments)
