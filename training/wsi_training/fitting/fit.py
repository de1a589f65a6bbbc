"""The training loop: seeded, and resumable from its last checkpoint with the same result."""

import math
import pickle
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, update_bn

from wsi_engine.common.arrays import Floats
from wsi_engine.common.files import atomic
from wsi_engine.errors import UsageError
from wsi_engine.model.networks import Network
from wsi_training.data.sampler import Batch, Sampler
from wsi_training.fitting.losses import accuracies, losses, network_input, training_logits
from wsi_training.fitting.precision import half_format, mixed_precision
from wsi_training.progress import Report
from wsi_training.recipe import Schedule

_WARM_UP = 0.08
_SAVE_EVERY_S = 60
_TILES_TO_INFER = 8
_AVERAGE_EVERY = 5
_STATISTICS_STEPS = 40


@dataclass(frozen=True)
class Epoch:
    """Loss and tile accuracy. Those of validation are NaN where nothing is held out."""

    loss: float
    accuracy: float
    validation_loss: float
    validation_accuracy: float


@torch.no_grad()
def infer(network: Network, batch: Batch) -> tuple[Floats, Tensor]:
    """The features and the logits of some tiles, in full precision."""
    device = next(network.eval().parameters()).device
    features = torch.cat(
        [network.embed(part.to(device)) for part in torch.from_numpy(batch.tiles).split(_TILES_TO_INFER)]
    )
    return features.cpu().numpy(), network.classify(features).cpu()


def steps_an_epoch(schedule: Schedule, sampler: Sampler) -> int:
    return math.ceil((schedule.tiles_per_epoch or sampler.tiles_held) / schedule.batch)


class Fit:
    """One network's training."""

    def __init__(self, network: Network, schedule: Schedule, device: torch.device, checkpoint: Path) -> None:
        self._network, self._schedule, self._device, self._checkpoint = network, schedule, device, checkpoint
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._optimiser = _optimiser(network, schedule)
        self._scaler = torch.GradScaler(device.type, enabled=half_format(device) == torch.float16)
        self._mean = AveragedModel(network) if schedule.average else None
        self._step = 0
        self._history: list[Epoch] = []
        self._running: list[tuple[float, float]] = []
        if checkpoint.exists():
            self._restore()

    def run(self, sampler: Sampler, validation: Batch | None, report: Report) -> list[Epoch]:
        """Train to the end."""
        period = steps_an_epoch(self._schedule, sampler)
        total, saved = period * self._schedule.epochs, time.monotonic()
        for batch in self._batches(sampler, total):
            self._running.append(self._learn(batch, _rate(self._schedule, self._step, total)))
            self._step += 1
            if (
                self._mean
                and self._step > total * (1 - self._schedule.average)
                and (total - self._step) % _AVERAGE_EVERY == 0
            ):
                self._mean.update_parameters(self._network)
            if self._step % period == 0:
                self._end_epoch(validation)
            if self._step == total or time.monotonic() - saved > _SAVE_EVERY_S:
                self._save()
                saved = time.monotonic()
            report(self._step, total, _describe(self._history))
        if self._mean:
            self._take_mean(self._mean, sampler, total)
        return self._history

    def _take_mean(self, mean: AveragedModel, sampler: Sampler, total: int) -> None:
        """Mean weights give other activations, so the batch norms' statistics are gathered again."""
        self._network.load_state_dict(mean.module.state_dict())
        torch.manual_seed(self._schedule.seed)
        steps = range(min(total, _STATISTICS_STEPS))
        batches = (sampler.draw(self._schedule.batch, (self._schedule.seed, step)) for step in steps)
        update_bn((torch.from_numpy(network_input(batch)) for batch in batches), self._network, self._device)

    def _batches(self, sampler: Sampler, total: int) -> Iterator[Batch]:
        """A GPU is fed by threads. On a CPU they would only take cores from the network."""
        seeds = ((self._schedule.seed, step) for step in range(self._step, total))
        if self._device.type == "cpu":
            yield from (sampler.draw(self._schedule.batch, seed) for seed in seeds)
            return
        threads = min(torch.get_num_threads(), 16)
        with ThreadPoolExecutor(threads) as pool:
            waiting: deque[Future[Batch]] = deque()
            for seed in seeds:
                waiting.append(pool.submit(sampler.draw, self._schedule.batch, seed))
                if len(waiting) > threads:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    def _learn(self, batch: Batch, rate: float) -> tuple[float, float]:
        schedule, network = self._schedule, self._network.train()
        torch.manual_seed(schedule.seed * 2**31 + self._step)
        for module in network.modules():
            if any(not parameter.requires_grad for parameter in module.parameters(recurse=False)):
                module.training = False  # a frozen batch norm keeps its statistics too
        for group in self._optimiser.param_groups:
            group["lr"] = rate
        self._optimiser.zero_grad()
        loss = accuracy = 0.0
        for indices in np.array_split(
            np.arange(schedule.batch), max(1, schedule.batch // (schedule.tiles_at_once or schedule.batch))
        ):
            part = batch.part(slice(indices[0], indices[-1] + 1))
            with mixed_precision(network, self._device):
                logits = training_logits(network, part, self._device)
            share = losses(logits, part, schedule.label_smoothing).sum() / schedule.batch
            self._scaler.scale(share).backward()
            loss += share.item()
            accuracy += float(accuracies(logits, part).sum()) / schedule.batch
        if not math.isfinite(loss):
            raise UsageError(f"Training diverged at step {self._step + 1}. Lower the recipe's learning_rate.")
        if schedule.clip_gradient:
            self._scaler.unscale_(self._optimiser)
            torch.nn.utils.clip_grad_norm_(network.parameters(), schedule.clip_gradient)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return loss, accuracy

    def _end_epoch(self, validation: Batch | None) -> None:
        measured = (math.nan, math.nan)
        if validation:
            logits = infer(self._network, validation)[1]
            measured = losses(logits, validation).mean().item(), float(accuracies(logits, validation).mean())
        loss, accuracy = np.mean(self._running, axis=0).tolist()
        self._history.append(Epoch(loss, accuracy, *measured))
        self._running = []

    def _parts(self) -> dict[str, Any]:
        parts = {"network": self._network, "optimiser": self._optimiser, "scaler": self._scaler}
        return {**parts, "mean": self._mean} if self._mean else parts

    def _save(self) -> None:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        progress = {"step": self._step, "running": self._running, "history": [vars(each) for each in self._history]}
        with atomic(self._checkpoint) as temporary:
            torch.save(state | progress, temporary)

    def _restore(self) -> None:
        try:
            state = torch.load(self._checkpoint, map_location=self._device, weights_only=True)
            for name, part in self._parts().items():
                if state[name]:  # a scaler that was switched off saves nothing
                    part.load_state_dict(state[name])
        except (EOFError, KeyError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise UsageError(f"{self._checkpoint}: is damaged. Delete it to train from the start.") from error
        self._step, self._running = state["step"], state["running"]
        self._history = [Epoch(**each) for each in state["history"]]


def _optimiser(network: Network, schedule: Schedule) -> torch.optim.Optimizer:
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": schedule.weight_decay},
        {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0},
    ]
    return (torch.optim.AdamW if schedule.optimiser == "adamw" else torch.optim.Adam)(groups, fused=True)


def _rate(schedule: Schedule, step: int, total: int) -> float:
    if schedule.decay == "none":
        return schedule.learning_rate
    return schedule.learning_rate * min(1, (step + 1) / (total * _WARM_UP)) * (1 + math.cos(math.pi * step / total)) / 2


def _describe(history: list[Epoch]) -> str:
    if not history:
        return ""
    last = history[-1]
    held_out = "" if math.isnan(last.validation_loss) else f", held-out tiles {last.validation_accuracy:.0%} right"
    return f"epoch {len(history)}: loss {last.loss:.3f}{held_out}"
