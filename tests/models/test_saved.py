"""Each pickle in format1/ holds a model saved by release 0.1.0, and the scores that it gave SAMPLES there."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from qlib_film.errors import InputError
from qlib_film.models import RSAPDFM
from qlib_film.panel.samples import Samples

VALUES = (torch.arange(90.0) * 7 % 11 - 5).view(30, 3) / 4
SAMPLES = Samples(
    VALUES, torch.arange(6, 30), 7, VALUES[6:, :2], VALUES[6:, 2], np.array([0, 24]), list("abc"), list("de")
)


@pytest.mark.parametrize("name", ["rsap_dfm", "factorvae", "film_lstm", "film_tcn"])
def test_a_model_of_format_1_scores_as_it_did(name):
    model, scores = pickle.loads((Path(__file__).with_name("format1") / f"{name}.pkl").read_bytes())
    np.testing.assert_allclose(model.score(SAMPLES), scores, atol=1e-5)
    assert scores.std() > 1e-3 and model.options.optimiser == "adamw"


def test_a_newer_format_is_refused():
    model = RSAPDFM()
    with pytest.raises(InputError, match="newer qlib_film"):
        model.__setstate__(model.__getstate__() | {"format": 99})
