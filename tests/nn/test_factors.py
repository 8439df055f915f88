import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from qlib_film.nn.factors import AttentionPrior, Exposures, Gaussian
from qlib_film.nn.noise import use_generator
from qlib_film.training.device import Device
from qlib_film.training.graphs import PaddedBatches
from qlib_film.training.seed_trainer import SeedTrainer
from tests.model_cases import make_model, make_samples, train_model

ABLATIONS = [
    {},
    {"jump": False, "loading": False, "auxiliary": "none"},
    {"auxiliary": "none"},
    {"jump": False},
    {"loading": False},
    {"bilevel": False},
    {"auxiliary": "returns"},
    {"auxiliary": "returns_kl"},
    {"auxiliary": "both"},
    {"perturbation_kind": "raw", "perturbation": 1.0},
]
DAILY_MODELS = [*(("rsap_dfm", options) for options in ABLATIONS), ("factor_vae", {}), ("plain_gru", {})]


def make_trainer(name, stock_count=12, **options):
    model, samples = make_model(name, **options), make_samples([stock_count])
    return SeedTrainer(model, 0, model.settings, samples, Device.pick("cpu", "fp32")), samples.gather_batch(slice(None))


@pytest.mark.parametrize("name", ["rsap_dfm", "factor_vae", "plain_gru"])
def test_a_daily_model_learns_a_planted_signal(name):
    (trainer,) = train_model(make_model(name, hidden=16, lr=0.02, seeds=[1]), make_samples([40] * 40))
    assert trainer.history[-1].valid_rank_ic > 0.75


@pytest.mark.parametrize(
    ("index", "changed"), [(0, {"gru", "prior", "regime", "jump"}), (1, {"alpha_beta", "loading"})]
)
def test_each_phase_of_algorithm_1_changes_only_its_own_parameters(index, changed):
    trainer, batch = make_trainer("rsap_dfm")
    initial = {name: value.clone() for name, value in trainer.network.named_parameters()}
    trainer.update_phase(index, batch, 0.01, 1.0)
    updated = {name for name, value in trainer.network.named_parameters() if not torch.equal(value, initial[name])}
    assert updated == {name for name in initial if name.split(".")[0] in changed}


def test_the_rsap_loss_is_squared_error_minus_weighted_correlation(monkeypatch):
    monkeypatch.setattr(Gaussian, "sample", lambda self: self.mean)
    trainer, batch = make_trainer("rsap_dfm", perturbation=0, ic_weight=3)
    scores, labels = trainer.network(*batch[:2]).detach().numpy(), batch.labels.numpy()
    expected = np.mean((scores - labels) ** 2) - 3 * np.corrcoef(scores, labels)[0, 1]
    assert trainer.phases[0].loss(batch).item() == pytest.approx(expected, abs=1e-5)


def test_the_factor_vae_loss_is_negative_log_likelihood_plus_weighted_kl():
    trainer, batch = make_trainer("factor_vae", kl_weight=2)
    day = trainer.network.forward_day(batch.windows)
    posterior = trainer.network.posterior(day.features, batch.labels)
    log_likelihood = Normal(*day.exposures.compute_returns(posterior)).log_prob(batch.labels).mean()
    expected = -log_likelihood - np.log(2 * np.pi) / 2 + 2 * kl_divergence(Normal(*posterior), Normal(*day.prior)).sum()
    torch.testing.assert_close(trainer.phases[0].loss(batch), expected)


def test_moments_match_sampling():
    torch.manual_seed(0)
    exposures = Exposures(Gaussian(torch.randn(4), torch.rand(4)), torch.randn(4, 3))
    factors = Gaussian(torch.randn(3), torch.rand(3))
    alphas, draws = (Gaussian(*(part.expand(200_000, -1) for part in g)).sample() for g in (exposures.alpha, factors))
    returns, expected = alphas + draws @ exposures.beta.T, tuple(exposures.compute_returns(factors))
    torch.testing.assert_close((returns.mean(0), returns.std(0)), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(("kind", "size"), [("unit", 0.1), ("unit", -0.1), ("sign", 0.1), ("raw", 2.0)])
def test_the_posterior_is_a_step_along_the_gradient_of_the_squared_error(kind, size):
    trainer, batch = make_trainer("rsap_dfm", perturbation=size, perturbation_kind=kind)
    day = trainer.network.forward_day(batch.windows)
    factors = day.prior.mean
    error = (day.exposures.compute_mean_returns(factors) - batch.labels).square().mean()
    (gradient,) = torch.autograd.grad(error, factors)
    expected = {"unit": gradient / gradient.norm(), "sign": gradient.sign(), "raw": gradient}[kind]
    torch.testing.assert_close(
        trainer.network.perturb_factors(day.exposures, factors, batch.labels), factors + size * expected
    )


@pytest.mark.parametrize(("name", "options"), DAILY_MODELS)
def test_a_day_with_one_stock_stays_finite(name, options):
    trainer, batch = make_trainer(name, stock_count=1, **options)
    list(trainer.run_epoch(lambda: None))
    assert trainer.total_loss.isfinite() and trainer.network(*batch[:2]).isfinite().all()


@pytest.mark.parametrize(("name", "options"), [*DAILY_MODELS, ("film_tcn", {}), ("gmu_itransformer", {})])
def test_padding_changes_no_loss_or_gradient(name, options):
    """The GPU pads batches to a fixed shape."""
    model, samples, spans = make_model(name, **options), make_samples([13, 30]), np.array([[13, 43], [0, 13]])
    torch.manual_seed(0)
    padded = PaddedBatches(samples, spans).gather_batch(torch.tensor([1]), 30)
    assert len(padded.labels) == 30
    for phase in model.phases(model.build().eval()):
        results = []
        for batch in (padded, samples.gather_batch(slice(0, 13))):
            with use_generator(np.random.default_rng(0)):
                loss = phase.loss(batch)
            results.append([loss, *torch.autograd.grad(loss, phase.parameters, materialize_grads=True)])
        torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


def test_a_head_with_no_positive_attention_stays_finite():
    prior, features = AttentionPrior(4, 2), torch.rand(5, 4, requires_grad=True)
    prior.queries.data, prior.key.weight.data = -torch.ones(2, 4), torch.eye(4)
    total = sum(prior(features)).sum()
    total.backward()
    assert total.isfinite() and features.grad.isfinite().all()


def test_the_rsap_score_follows_the_documented_equations():
    trainer, batch = make_trainer("rsap_dfm")
    network, x = trainer.network, batch.windows
    z_scores = (x - x.mean(0)) / (x.var(0, correction=0) + 1e-4).sqrt()
    features = network.gru.cell(torch.cat([x, z_scores], dim=2).transpose(0, 1))[0][-1]
    regime = network.regime(features).mean(0).tanh()
    prior = network.prior
    attention = torch.cosine_similarity(prior.queries[:, None], prior.key(features)[None], dim=2).relu()
    pooled = attention @ prior.value(features) / (attention.sum(1, keepdim=True) + 1e-6)
    factors = prior.distribution(pooled)[:, 0] + network.jump(regime)
    loads = 1 + network.loading(torch.cat([features, regime.expand(len(x), -1)], dim=1))
    alpha, beta = network.alpha_beta.alpha(features)[:, 0], network.alpha_beta.beta(features) / len(factors) ** 0.5
    torch.testing.assert_close(network(x, batch.context), loads[:, 0] * alpha + (loads[:, 1:] * beta) @ factors)
