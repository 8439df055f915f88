"""FiLM modulation and feature importance of a fusion ranker (FiLM paper, section 6.2)."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from qlib_film.models import FusionRanker
from qlib_film.nn.fusions import FiLM
from qlib_film.nn.ranker import Ranker
from qlib_film.panel.samples import Samples, to_device
from qlib_film.stats.correlation import compute_daily_rank_ic
from qlib_film.stats.metrics import assign_quintiles
from qlib_film.training.batches import shuffle_within_days
from qlib_film.training.scoring import score_all


class _Modulation(nn.Module):
    """Each stock's mean gamma and beta, and the means of their squares."""

    def __init__(self, ranker: Ranker) -> None:
        super().__init__()
        self.film = ranker.fusion

    def forward(self, windows: Tensor, context: Tensor) -> Tensor:
        assert isinstance(self.film, FiLM)
        with torch.autocast(context.device.type, enabled=False):
            both = torch.stack(self.film.compute_gamma_beta(context), dim=1).flatten(2)
        return torch.cat([both.mean(2), both.square().mean(2)], dim=1)


class _ContextVariants(nn.Module):
    """Scores (stocks, variants) for contexts (stocks, variants, fundamentals), encoding the windows once if it can."""

    def __init__(self, ranker: Ranker) -> None:
        super().__init__()
        self.ranker = ranker

    def forward(self, windows: Tensor, contexts: Tensor) -> Tensor:
        if self.ranker.modulates_inside or not self.ranker.is_built_in:
            return torch.stack([self.ranker(windows, context) for context in contexts.unbind(1)], dim=1)
        encoded = self.ranker.encoder(windows).repeat_interleave(contexts.shape[1], dim=0)
        return self.ranker.fuse_and_score(encoded, contexts.flatten(0, 1)).view(contexts.shape[:2])


def _score_with(model: FusionRanker, wrapper: type[_Modulation | _ContextVariants], samples: Samples) -> np.ndarray:
    """Return the outputs of each seed's network inside `wrapper`, shape (samples, seeds, outputs)."""
    device = model.get_scoring_device()
    networks: list[nn.Module] = [wrapper(net) for net in model.load_networks(device.device) if isinstance(net, Ranker)]
    return score_all(networks, to_device(device.device, samples)[0], device)


def compute_modulation(model: FusionRanker, samples: Samples, index: pd.MultiIndex) -> pd.DataFrame:
    """Return the mean and standard deviation of gamma and beta over stocks, channels and seeds, by quintile too."""
    moments = pd.DataFrame(_score_with(model, _Modulation, samples).mean(axis=1, dtype=np.float64), index)
    tables = {"all": moments.mean().to_frame(0).T}
    for name, values in zip(samples.context_names, samples.context.T.numpy(), strict=True):
        # A missing value was set to the median, and belongs in no quintile.
        tables[name] = moments.groupby(assign_quintiles(pd.Series(values, index).replace(0, np.nan))).mean()
    means = pd.concat(tables, names=["fundamental", "quintile"])
    deviations = np.sqrt(np.maximum(means[[2, 3]].to_numpy() - means[[0, 1]].to_numpy() ** 2, 0))
    return pd.DataFrame(
        {"gamma": means[0], "gamma_std": deviations[:, 0], "beta": means[1], "beta_std": deviations[:, 1]}
    )


def compute_importance(model: FusionRanker, samples: Samples, repeats: int) -> pd.DataFrame:
    """Return the drop in Rank IC when a fundamental is zeroed or permuted within days; a row per seed and repeat."""
    trials = [("zeroing", 0), *(("permutation", repeat) for repeat in range(repeats))]
    variants = [(column, *trial) for column in range(len(samples.context_names)) for trial in trials]
    contexts = samples.context[:, None].repeat(1, 1 + len(variants), 1)
    generator = np.random.default_rng(0)
    for slot, (column, method, _) in enumerate(variants, 1):
        order = shuffle_within_days(samples.day_starts, generator)
        contexts[:, slot, column] = 0 if method == "zeroing" else samples.context[order, column]
    scores = _score_with(model, _ContextVariants, replace(samples, context=contexts))
    rows, labels = [], samples.labels.numpy()
    for position, seed in enumerate(model.weights):
        baseline, *altered = (
            pd.Series(compute_daily_rank_ic(variant, labels, samples.day_starts)).mean()
            for variant in scores[:, position].T
        )
        for (column, method, repeat), rank_ic in zip(variants, altered, strict=True):
            rows.append((samples.context_names[column], method, seed, repeat, baseline - rank_ic))
    return pd.DataFrame(rows, columns=["fundamental", "method", "seed", "repeat", "rank_ic_drop"])
