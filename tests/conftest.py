import os
import pickle
import sqlite3
import tarfile
from contextlib import closing

import pytest
import torch
from hypothesis import settings

from qlib_film.data.convert import convert
from qlib_film.data.simulate import simulate
from qlib_film.download.client import set_server_address
from tests.helpers import ROOT, SHARED, activate_directory

# No test may reach BaoStock, in this process or in one that it starts. Nothing listens on this port.
os.environ["BAOSTOCK_SERVER"] = "127.0.0.1:9"
set_server_address(os.environ["BAOSTOCK_SERVER"])
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "OMP_NUM_THREADS": "1"}
for name in ("QLIB_DATA", "QLIB_FILM_STORE"):
    os.environ.pop(name, None)
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def share_cache(tmp_path_factory):
    """Cache entries are keyed by data version, so all tests can share one directory."""
    os.environ["QLIB_FILM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolate_home(tmp_path, monkeypatch):
    """Each test has its own working directory and request quota."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def market():
    return simulate(stocks=60, first_year=2014, last_year=2020)


@pytest.fixture(scope="session")
def market_directory(market, tmp_path_factory):
    root = tmp_path_factory.mktemp("market")
    market.write(root / "files")
    convert(root / "files", root / "qlib")
    return root / "qlib"


@pytest.fixture
def reader(market_directory):
    """The simulated market, as Qlib's current data."""
    return activate_directory(market_directory)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED


@pytest.fixture
def release_project(tmp_path, monkeypatch):
    """A project recorded by release 0.2.0, extracted into the working directory with its absolute paths rewritten.

    Its experiments are fusion, factor, blend and rolling. expected/ holds the rankings that 0.2.0 predicted.
    """
    with tarfile.open(ROOT / "tests/fixtures/release_0_2_0/project.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database, database:
        for table, column in {"experiments": "artifact_location", "runs": "artifact_uri"}.items():
            statement = f"UPDATE {table} SET {column} = ? || substr({column}, instr({column}, '/mlruns/'))"
            database.execute(statement, [str(tmp_path)])
    for path in tmp_path.glob("mlruns/*/*/artifacts/config"):
        config = pickle.loads(path.read_bytes())
        config["qlib_init"]["provider_uri"] = str(tmp_path / "qlib_data")
        path.write_bytes(pickle.dumps(config))
    monkeypatch.setenv("QLIB_DATA", str(tmp_path / "qlib_data"))
    return tmp_path
