"""Which experts the simulated tokens pick, and which GPU holds each expert."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from audit_lib.example.scenarios import GPUS, HOT_RANK, Scenario

DENSE_LAYERS, MOE_LAYERS, EXPERTS, TOP_K = 3, 58, 256, 8


@dataclass(frozen=True, eq=False)
class Routing:
    """Both are [MoE layers, experts]: each expert's share of picks, and the expert in each slot."""

    shares: NDArray[np.float64]
    slots: NDArray[np.int64]

    def picks(self, tokens: int, seed: int = 0) -> NDArray[np.int64]:
        """[MoE layers, experts] for one forward pass."""
        return np.random.default_rng([tokens, seed]).multinomial(tokens * TOP_K, self.shares)

    def by_gpu(self, picks: NDArray[np.int64]) -> NDArray[np.int64]:
        """[MoE layers, experts] -> [MoE layers, GPUs, experts on that GPU]."""
        return np.take_along_axis(picks, self.slots, axis=1).reshape(MOE_LAYERS, GPUS, -1)


def routing_of(scenario: Scenario) -> Routing:
    return _routing(scenario.hot_gpu_weight, scenario.placed)


@cache
def _routing(hot_gpu_weight: float, placed: bool) -> Routing:
    rng = np.random.default_rng(671)
    groups = rng.lognormal(0, 0.2, (MOE_LAYERS, GPUS))
    groups[:, HOT_RANK] *= hot_gpu_weight
    weights = groups.repeat(EXPERTS // GPUS, axis=1) * rng.lognormal(0, 0.55, (MOE_LAYERS, EXPERTS))
    # A token picks an expert at most once, which bounds the hottest expert's share.
    weights = np.minimum(weights, 0.4 / TOP_K * weights.sum(axis=1, keepdims=True))
    shares = weights / weights.sum(axis=1, keepdims=True)
    if not placed:
        return Routing(shares, np.tile(np.arange(EXPERTS), (MOE_LAYERS, 1)))
    # Deal the experts out, hottest first, back and forth over the GPUs.
    rounds = np.argsort(-shares, axis=1).reshape(MOE_LAYERS, -1, GPUS)
    rounds[:, 1::2] = rounds[:, 1::2, ::-1].copy()
    return Routing(shares, rounds.transpose(0, 2, 1).reshape(MOE_LAYERS, EXPERTS))
