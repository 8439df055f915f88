"""Model configurations and synthetic samples that the network, trainer and model tests share."""

import numpy as np
import torch

from qlib_film.models import RSAPDFM, FactorVAE, FusionRanker, RegimeFiLM
from qlib_film.models.base import Inputs
from qlib_film.models.factor import PlainGRU
from qlib_film.panel.samples import Samples
from qlib_film.training.device import Device
from qlib_film.training.trainer import train

MODELS = {
    f"{fusion}_{encoder}": (FusionRanker, {"encoder": encoder, "fusion": fusion})
    for encoder in ("lstm", "tcn", "itransformer")
    for fusion in ("concat", "gmu", "film")
}
MODELS |= {
    "control": (FusionRanker, {"fusion": "none"}),
    "every_block": (FusionRanker, {"film_at": "blocks", "gamma_bound": 4, "generator_width": 16}),
    "low_rank": (FusionRanker, {"encoder": "itransformer", "film_at": "embedding"}),
    "rsap_dfm": (RSAPDFM, {}),
    "factor_vae": (FactorVAE, {}),
    "plain_gru": (PlainGRU, {}),
    "regime_film": (RegimeFiLM, {}),
}


def make_samples(day_sizes=(30, 41, 25, 36), window=5, seed=0):
    """Return samples whose label is the first feature's last value plus noise, for a Rank IC of at most about 0.9."""
    generator, count = torch.Generator().manual_seed(seed), sum(day_sizes)
    panel, ends = torch.randn(count * window, 3, generator=generator), torch.arange(1, count + 1) * window - 1
    context, noise = torch.randn(count, 3, generator=generator).split([2, 1], dim=1)
    labels = 0.9 * panel[ends, 0] + 0.4 * noise[:, 0]
    return Samples(panel, ends, window, context, labels, np.cumsum([0, *day_sizes]), list("abc"), list("de"))


def make_model(name, window=5, **options):
    """Return a model of MODELS that is ready to build for `make_samples`."""
    cls, defaults = MODELS[name]
    model = cls(**{"hidden": 8, "n_epochs": 3, "seeds": [1, 2], "precision": "fp32"} | defaults | options)
    model.inputs = Inputs(list("abc"), window, list("de"))
    return model


def train_model(model, samples=None, device="cpu", validate=True, **arguments):
    window = model.inputs.window
    samples = make_samples(window=window) if samples is None else samples
    valid = make_samples(window=window, seed=1) if validate else None
    selected = Device.pick(device, model.options.precision)
    return train(model, model.settings, samples, valid, selected, **arguments)


def assert_equal_results(trainers, expected_trainers):
    for trainer, expected in zip(trainers, expected_trainers, strict=True):
        torch.testing.assert_close(trainer.best_weights, expected.best_weights, rtol=0, atol=0)
        torch.testing.assert_close(trainer.best_scores, expected.best_scores, rtol=0, atol=0)
        np.testing.assert_array_equal(np.array(trainer.history)[:, :-1], np.array(expected.history)[:, :-1])


def interrupt_after(step_count):
    """Return an `on_step` callback that raises KeyboardInterrupt after `step_count` calls."""
    remaining = iter(range(step_count))

    def count_step():
        if next(remaining, None) is None:
            raise KeyboardInterrupt

    return count_step
