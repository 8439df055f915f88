"""The CUDA back end against the CPU one."""

import numpy as np
import pytest
import torch
from torch import nn

from qlib_film.nn.factors import Gaussian
from qlib_film.nn.recurrent import compute_states
from qlib_film.nn.tcn import CausalBlock
from qlib_film.panel.samples import to_device
from qlib_film.training.device import Device
from qlib_film.training.scoring import score_all
from tests.helpers import make_alpha360_dataset, make_film_dataset
from tests.model_cases import MODELS, assert_equal_results, interrupt_after, make_model, make_samples, train_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True, params=[False, True], ids=["eager", "fast"])
def is_fast(request, monkeypatch):
    monkeypatch.setenv("QLIB_FILM_FAST_CUDA", str(int(request.param)))
    return request.param


def compare_devices(module, apply_module, x):
    results = []
    for device in ("cpu", "cuda"):
        inputs = x.detach().to(device).requires_grad_()
        with Device.pick(device, "fp32").use_matmul_precision(is_training=True):
            outputs = apply_module(module.to(device), inputs)
            gradients = torch.autograd.grad(outputs.sin().sum(), [inputs, *module.parameters()])
        results.append([outputs.cpu(), *(gradient.cpu() for gradient in gradients)])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(("hidden", "last"), [(8, 1), (64, 1), (64, 20), (96, 20)])
def test_recurrent_layers_equal_the_cpu(layer, hidden, last):
    torch.manual_seed(0)
    compare_devices(layer(5, hidden), lambda module, x: compute_states(module, x, last), torch.randn(20, 5, 37))


@pytest.mark.parametrize(("inputs", "outputs", "dilation"), [(3, 8, 1), (64, 64, 4), (64, 64, 32), (96, 96, 2)])
def test_the_tcn_block_equals_the_cpu(inputs, outputs, dilation):
    torch.manual_seed(0)
    compare_devices(CausalBlock(inputs, outputs, dilation, 0), lambda module, x: module(x), torch.randn(20, 7, inputs))


def test_tcn_dropout_has_its_rate_and_scale_in_both_passes():
    block, x = CausalBlock(64, 64, 1, 0.3).cuda(), torch.zeros(20, 100, 64, device="cuda")
    nn.init.ones_(block.conv.bias)
    outputs = block(x)
    assert [(outputs == 0).float().mean().item(), outputs.mean().item()] == pytest.approx([0.3, 1], abs=0.01)
    torch.testing.assert_close(torch.autograd.grad(outputs.sum(), block.conv.bias)[0], outputs.sum((0, 1)))


@pytest.mark.parametrize("hidden", [8, 96])
def test_a_recurrent_layer_stays_in_float32_under_autocast(hidden):
    with Device.pick("cuda", "bf16").autocast():
        assert compute_states(nn.LSTM(3, hidden).cuda(), torch.randn(4, 3, 5).cuda(), 1).dtype == torch.float32


@pytest.mark.parametrize("name", MODELS)
def test_training_without_noise_follows_the_cpu(name, is_fast, monkeypatch):
    """The day sizes give whole-day models two padded sizes."""
    monkeypatch.setattr(Gaussian, "sample", lambda self: self.mean)
    options = {"dropout": 0} if "dropout" in MODELS[name][0].options_type.model_fields else {}
    model, samples = make_model(name, n_epochs=2, average_epochs=0.5, **options), make_samples([30, 600, 41, 520])
    for actual, expected in zip(train_model(model, samples, "cuda"), train_model(model, samples), strict=True):
        assert bool(actual.graph_steps) == is_fast
        assert actual.history[-1].loss == pytest.approx(expected.history[-1].loss, abs=5e-3)
        assert np.corrcoef(actual.best_scores, expected.best_scores)[0, 1] > 0.999


@pytest.mark.parametrize("name", MODELS)
def test_scores_equal_the_cpu(name):
    networks, samples = [make_model(name).build() for _ in range(2)], make_samples([30, 600, 1, 41])
    expected, device = score_all(networks, samples, Device.pick("cpu", "fp32")), Device.pick("cuda")
    actual = score_all([network.cuda() for network in networks], to_device(device.device, samples)[0], device)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("film_tcn", {}),
        ("film_tcn", {"precision": "bf16"}),
        ("gmu_lstm", {"hidden": 96}),
        ("film_itransformer", {"precision": "auto"}),
        ("rsap_dfm", {}),
    ],
)
def test_concurrent_and_resumed_seeds_equal_seeds_trained_alone(name, options, tmp_path):
    alone = [train_model(make_model(name, seeds=[seed], **options), device="cuda")[0] for seed in (1, 2)]
    model, path = make_model(name, **options), tmp_path / "checkpoint.pt"
    assert_equal_results(train_model(model, device="cuda"), alone)
    with pytest.raises(KeyboardInterrupt):
        train_model(model, device="cuda", checkpoint_path=path, on_step=interrupt_after(11))
    assert_equal_results(train_model(model, device="cuda", checkpoint_path=path), alone)


def test_a_custom_encoder_that_reads_values_on_the_host_trains_eagerly(monkeypatch):
    class ScalingEncoder(nn.Linear):
        def __init__(self, n_features, window, hidden, dropout):
            super().__init__(n_features, hidden)
            self.width = hidden

        def forward(self, windows):
            return nn.functional.dropout(super().forward(windows[:, -1] / windows.std().item()), 0.1, self.training)

    monkeypatch.setattr("qlib_film.models.fusion.resolve_config", lambda config: (ScalingEncoder, {}))
    model = make_model("film_tcn", encoder="a.B", lr=0.03, n_epochs=8)
    trainers = train_model(model, device="cuda")
    assert trainers[0].graph_steps is None and trainers[0].history[-1].valid_rank_ic > 0.6
    assert_equal_results(train_model(model, device="cuda"), trainers)


@pytest.mark.parametrize("name", ["film_tcn", "rsap_dfm"])
def test_a_model_fitted_on_a_gpu_predicts_the_same_on_the_cpu(reader, name):
    dataset = make_alpha360_dataset(window=10, bar_shapes=True) if name == "rsap_dfm" else make_film_dataset(window=10)
    model = make_model(name, device="cuda").fit(dataset)
    expected = model.predict(dataset)
    model.options = model.options.model_copy(update={"device": "cpu"})
    np.testing.assert_allclose(model.predict(dataset), expected, atol=2e-5)
