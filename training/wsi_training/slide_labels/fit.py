"""Fitting an attention head (Ilse et al., 2018) to bags, and the linear baseline that it has to beat."""

import math
from dataclasses import replace

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from wsi_engine.common.arrays import Floats, Indices
from wsi_engine.model.head import HeadWeights
from wsi_training.slide_labels.bags import Bags

_UNITS = 64
_BATCH = 32
_EPOCHS = 12
_FEWEST_STEPS = 300
_RATE = 5e-3
_DROPOUT = 0.25
_TILE_SHARE = 0.4
"""Each step sees a random part of each slide, which keeps a head from learning single tiles by heart."""
_TILES_AT_ONCE = (4, 2048)
_DECAY = {"hidden": 3e-3, "score": 1e-2, "from_hidden": 1e-2, "from_features": 2e-2}
_USUAL_WIDTH = 192
"""The number of features for which the rate and the decays hold. Longer embeddings are scaled to the same length."""


def fit_head(
    bags: Bags, chosen: Indices, classes: Indices, device: torch.device, epochs: int | None, seed: int
) -> HeadWeights:
    """Two members that take standardised features: one classifies tiles linearly, and one by its hidden layer.

    The first holds up with few slides, and the second finds what no line can. Classes are drawn equally often.
    """
    torch.set_flush_denormal(True)  # unused weights decay into them, which slows a CPU tenfold
    rng, width, count = np.random.default_rng(seed), bags.tiles.shape[1], int(classes.max()) + 1
    scale, batch = min(1, math.sqrt(_USUAL_WIDTH / width)), min(_BATCH, len(chosen))
    steps = math.ceil((epochs or _EPOCHS) * len(chosen) / batch)
    steps = steps if epochs else max(steps, _FEWEST_STEPS)
    start = {
        "hidden": rng.normal(0, 0.5 / math.sqrt(width) / scale, (2, width, _UNITS)),
        "hidden_bias": np.zeros((2, 1, _UNITS)),
        "score": np.zeros((2, _UNITS, 1)),
        "from_hidden": np.zeros((2, _UNITS, count)),
        "from_features": np.zeros((2, width, count)),
        "bias": np.zeros((2, 1, count)),
    }
    weights = {
        name: torch.tensor(each, dtype=torch.float32, device=device).requires_grad_() for name, each in start.items()
    }
    groups = [
        {
            "params": [value],
            "weight_decay": 2 * _DECAY.get(name, 0),
            "lr": _RATE * (scale if name in ("hidden", "from_features") else 1),
        }
        for name, value in weights.items()
    ]
    optimiser = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    is_linear = torch.tensor([1.0, 0.0], device=device).view(2, 1, 1)
    odds, sizes = 1 / np.bincount(classes[chosen])[classes[chosen]], bags.sizes
    taken = np.minimum(sizes, np.clip(np.ceil(sizes * _TILE_SHARE).astype(int), *_TILES_AT_ONCE))
    for drawn in rng.choice(chosen, (steps, batch), p=odds / odds.sum()):
        rows = np.concatenate([bags.starts[at] + rng.choice(sizes[at], taken[at], replace=False) for at in drawn])
        tiles = torch.from_numpy(bags.tiles[rows]).to(device).float() * scale
        kept = torch.from_numpy(rng.random((len(rows), _UNITS), np.float32) >= _DROPOUT).to(device)
        hidden = (tiles @ weights["hidden"] + weights["hidden_bias"]).relu() * (kept / (1 - _DROPOUT))
        logits = torch.lerp(hidden @ weights["from_hidden"], tiles @ weights["from_features"], is_linear)
        pooled = _pool(hidden @ weights["score"], logits, torch.from_numpy(taken[drawn]).to(device)) + weights["bias"]
        truth = torch.from_numpy(classes[drawn]).to(device)
        optimiser.zero_grad()
        (2 * functional.cross_entropy(pooled.flatten(0, 1), truth.repeat(2))).backward()
        optimiser.step()
        schedule.step()
    torch.set_flush_denormal(False)
    arrays = {name: value.detach().cpu().numpy() for name, value in weights.items()}
    return HeadWeights(**arrays | {name: arrays[name] * np.float32(scale) for name in ("hidden", "from_features")})


def _pool(scores: Tensor, logits: Tensor, sizes: Tensor) -> Tensor:
    """From (members, tiles, ...) to (members, bags, classes). The bags' tiles follow each other."""
    bag = torch.repeat_interleave(sizes)
    empty = scores.new_zeros(len(scores), len(sizes), 1)
    highest = empty.scatter_reduce(1, bag[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
    powers = (scores - highest[:, bag]).exp()
    return empty.expand(-1, -1, logits.shape[2]).index_add(1, bag, powers * logits) / empty.index_add(1, bag, powers)


def for_raw_features(head: HeadWeights, bags: Bags) -> HeadWeights:
    """The same head, with the standardisation folded into its first layers."""
    hidden, linear = head.hidden / bags.spread[:, None], head.from_features / bags.spread[:, None]
    hidden_bias, bias = head.hidden_bias - bags.centre[None] @ hidden, head.bias - bags.centre[None] @ linear
    return replace(head, hidden=hidden, hidden_bias=hidden_bias, from_features=linear, bias=bias)


def baseline(bags: Bags, chosen: Indices, classes: Indices, others: Indices) -> Floats:
    """The probabilities of `others` by logistic regression on mean embeddings."""
    machine = LogisticRegression(C=4 / bags.means.shape[1], class_weight="balanced", max_iter=2000)
    return np.asarray(machine.fit(bags.means[chosen], classes[chosen]).predict_proba(bags.means[others]), np.float32)
