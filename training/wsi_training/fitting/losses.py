"""What a network is trained to lower, for tiles and for the cells of a map."""

import math

import numpy as np
import torch
from torch import Tensor

from wsi_engine.common.arrays import Pixels
from wsi_engine.model.networks import Network
from wsi_training.data.cells import Role
from wsi_training.data.map_sampler import MapBatch
from wsi_training.data.sampler import Batch

_HARD_WEIGHT = 1.5


def network_input(batch: Batch) -> Pixels:
    """A map's crops are joined four to a window. Else nearly every cell would see the padding, as few do in a run."""
    count, height, width, _ = batch.tiles.shape
    if not isinstance(batch, MapBatch) or count % 4:
        return batch.tiles
    return batch.tiles.reshape(-1, 2, 2, height, width, 3).swapaxes(2, 3).reshape(-1, 2 * height, 2 * width, 3)


def training_logits(network: Network, batch: Batch, device: torch.device) -> Tensor:
    """For each tile or crop."""
    logits = network.classify(network.embed(torch.from_numpy(network_input(batch)).to(device)))
    if len(logits) == len(batch.tiles):
        return logits
    windows, rows, columns, classes = logits.shape
    return logits.reshape(windows, 2, rows // 2, 2, columns // 2, classes).transpose(2, 3).flatten(0, 2)


def losses(logits: Tensor, batch: Batch, smoothing: float = 0) -> Tensor:
    """Cross-entropy for each tile, where a label may allow several classes."""
    allowed, weights = (torch.from_numpy(array).to(logits.device) for array in (batch.allowed, batch.weights))
    logs = logits.float().log_softmax(dim=-1)
    labelled = logs.masked_fill(~allowed, -math.inf).logsumexp(dim=-1)
    if not isinstance(batch, MapBatch):
        return -(1 - smoothing) * (weights * labelled + (1 - weights) * logs[:, 0]) - smoothing * logs.mean(dim=1)
    roles = torch.from_numpy(batch.roles).to(logits.device)
    likely, hard = roles == Role.LIKELY, roles == Role.HARD
    unsure = (roles == Role.POSSIBLE) | (likely & ~_highest(labelled, likely, weights))
    fit = torch.where(unsure, torch.logaddexp(labelled, logs[..., 0]), labelled)
    counts = torch.where(_highest(-labelled, hard, torch.full_like(weights, 0.5)), _HARD_WEIGHT, 1) * (
        roles != Role.IGNORED
    )
    return -(counts * ((1 - smoothing) * fit + smoothing * logs.mean(dim=-1))).mean(dim=(1, 2))


def accuracies(logits: Tensor, batch: Batch) -> np.ndarray:
    """For each tile, whether it is right; or the share of its cells that are, of those whose label is not in doubt."""
    answers = logits.argmax(dim=-1).cpu().numpy()
    right = np.take_along_axis(batch.allowed, answers[..., None], axis=-1)[..., 0]
    if not isinstance(batch, MapBatch):
        return np.where(batch.weights >= 0.5, right, answers == 0)
    counted = ~np.isin(batch.roles, (Role.IGNORED, Role.POSSIBLE))
    return np.asarray((right & counted).sum(axis=(1, 2)) / counted.sum(axis=(1, 2)).clip(1))


def _highest(scores: Tensor, among: Tensor, shares: Tensor) -> Tensor:
    """In each crop, its share of the cells of `among`: those that score highest."""
    ranks = scores.detach().masked_fill(~among, -math.inf).flatten(1).argsort(descending=True, stable=True).argsort()
    return among & (ranks < (among.sum(dim=(1, 2)) * shares)[:, None]).view_as(among)
