import shutil
from contextlib import chdir
from types import SimpleNamespace

import pytest

from tests.production.helpers import make_task, record_task


@pytest.fixture(scope="session")
def recorded_project(market_directory, tmp_path_factory):
    with chdir(root := tmp_path_factory.mktemp("project")):
        monthly = record_task("monthly", make_task(), market_directory)
        daily = record_task("daily", make_task(sampling=1, features=["ret20", "turn20"]), market_directory)
    return SimpleNamespace(root=root, monthly=monthly, daily=daily)


@pytest.fixture
def project(recorded_project):
    """A copy of a recorder in the working directory, with the runs `monthly` and then `daily`."""
    shutil.copy(recorded_project.root / "mlflow.db", "mlflow.db")
    return recorded_project


@pytest.fixture
def data_copy(market_directory, tmp_path):
    return shutil.copytree(market_directory, tmp_path / "data_copy")
