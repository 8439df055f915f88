"""The padded, table-driven steps of the CUDA back end, run eagerly on the CPU."""

import numpy as np
import pytest
import torch

from qlib_film.nn.factors import Gaussian
from qlib_film.nn.precision import is_fast_cuda_enabled
from qlib_film.training import scoring, seed_trainer
from qlib_film.training.device import Device
from tests.model_cases import make_model, make_samples

CPU = Device.pick("cpu", "fp32")
# Two padded sizes: 512 and 520.
DAY_SIZES = [30, 520, 1, 41]


class FakeGraphRunner:
    """Like a graph, it repeats the first function that it received for a key."""

    def __init__(self, *_):
        self.generator, self.functions = torch.Generator(), {}

    def run(self, key, function):
        self.functions.setdefault(key, function)()

    def wait_for_inputs(self):
        pass

    wait_until_done = wait_for_inputs


@pytest.mark.parametrize(("name", "options"), [("rsap_dfm", {}), ("film_tcn", {"dropout": 0, "average_epochs": 1})])
def test_table_driven_steps_equal_eager_steps(name, options, monkeypatch):
    monkeypatch.setattr(Gaussian, "sample", lambda self: self.mean)
    model, samples = make_model(name, **options), make_samples(DAY_SIZES)
    expected, actual = (seed_trainer.SeedTrainer(model, 1, model.settings, samples, CPU) for _ in range(2))
    actual.graph_steps = seed_trainer._GraphSteps(FakeGraphRunner(), samples, actual.spans, len(actual.phases))
    for trainer in (expected, actual) * 2:
        list(trainer.run_epoch(lambda: None))
        trainer.finish_epoch(0.0, np.zeros(0), None)
    assert actual.history[-1].loss == pytest.approx(expected.history[-1].loss, abs=1e-4)
    torch.testing.assert_close(actual.best_weights, expected.best_weights, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["rsap_dfm", "factor_vae", "plain_gru"])
def test_padded_scoring_equals_eager_scoring(name, monkeypatch):
    monkeypatch.setattr(scoring, "GraphRunner", FakeGraphRunner)
    networks, samples = [make_model(name).build() for _ in range(2)], make_samples(DAY_SIZES)
    expected = scoring.score_all(networks, samples, CPU)
    np.testing.assert_allclose(scoring._score_with_graphs(networks, samples, CPU), expected, atol=1e-5)


def test_a_gpu_uses_graphs_unless_they_are_disabled(monkeypatch):
    monkeypatch.delenv("QLIB_FILM_FAST_CUDA", raising=False)
    assert is_fast_cuda_enabled(torch.device("cuda")) and not is_fast_cuda_enabled(CPU.device)
    monkeypatch.setenv("QLIB_FILM_FAST_CUDA", "0")
    assert not is_fast_cuda_enabled(torch.device("cuda"))
