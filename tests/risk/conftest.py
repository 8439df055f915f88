import pytest

from qlib_film.risk import load_risk_model
from tests.risk.helpers import make_planted_market


@pytest.fixture(scope="session")
def planted():
    return make_planted_market()


@pytest.fixture(scope="session")
def planted_reader(planted, tmp_path_factory):
    return planted.write(tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="session")
def planted_model(planted_reader):
    return load_risk_model(planted_reader)
