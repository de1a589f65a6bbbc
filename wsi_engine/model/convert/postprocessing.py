"""What a network's output is, and how it becomes the card's. One kind of output is never taken for another."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import ModelError
from wsi_engine.model.convert.cells import Cells, measure_stride, plan_cells
from wsi_engine.model.convert.facts import Facts, Scores
from wsi_engine.model.convert.original import Original

Activation = Literal["softmax", "sigmoid"] | None
_SUM_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Postprocessing:
    shape: tuple[int, ...]
    """Of the network's output for one tile: (channels,), or that and a map's two axes in the network's order."""
    channels_first: bool
    activation: Activation
    order: list[int] | None = None
    """Each class's place among the network's; None if there are no classes. A lone output is the second of two."""
    cells: Cells | None = None

    @property
    def channels(self) -> int:
        return self.shape[0 if self.channels_first else -1]

    def apply(self, outputs: NDArray[Any]) -> NDArray[np.float64]:
        """From the network's outputs to (tiles, *card.output_shape), in NumPy: the reference for the written graph."""
        scores = _channels_last(outputs, self.shape, self.channels_first)
        if self.activation == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        elif self.activation == "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))
        if self.order is None:
            return scores
        if self.channels == 1:
            scores = np.concatenate([1 - scores, scores], axis=-1)
        return (self.cells.pool(scores) if self.cells else scores)[..., self.order]


def find_postprocessing(
    path: Path, original: Original, facts: Facts, tiles: Pixels, outputs: NDArray[Any]
) -> Postprocessing:
    """Check that the original's `outputs` for these tiles are of the kind that `facts` says."""
    shape, channels_first = _layout(path, outputs, facts)
    scores = _channels_last(outputs, shape, channels_first)
    if not np.isfinite(scores).all():
        raise ModelError(f"{path}: gives values that are not finite. Check its weights, and --scaling.")
    if facts.kind == "features":
        return Postprocessing(shape, channels_first, None)
    activation = _activation(path, scores, facts, original.scores())
    if facts.kind == "values":
        return Postprocessing(shape, channels_first, activation)
    order = [facts.all_classes().index(name) for name in facts.classes_by_severity()]
    if facts.kind == "classes":
        return Postprocessing(shape, channels_first, activation, order)

    def score(tile: Pixels) -> NDArray[np.float64]:
        return np.asarray(_channels_last(original.score(tile), shape, channels_first)[0])

    rows, columns = scores.shape[1:3]
    if not (stride := facts.stride or measure_stride(score, tiles, scores)):
        raise ModelError(
            f"{path}: gives {columns}x{rows} px for a tile of {tiles.shape[2]}x{tiles.shape[1]}, and it is unclear "
            "what they cover. Give --stride: 1 if they are the tile's middle, else the factor by which it shrinks."
        )
    return Postprocessing(shape, channels_first, activation, order, plan_cells(facts, (columns, rows), stride))


def _channels_last(outputs: NDArray[Any], shape: tuple[int, ...], channels_first: bool) -> NDArray[np.float64]:
    scores = outputs.astype(np.float64).reshape(-1, *shape)
    return np.moveaxis(scores, 1, -1) if channels_first else scores


def _layout(path: Path, outputs: NDArray[Any], facts: Facts) -> tuple[tuple[int, ...], bool]:
    """The shape of one tile's output, and whether its channels come first."""
    shape = tuple(size for size in outputs.shape[1:] if size != 1) or (1,)
    if facts.kind != "values" and outputs.dtype.kind != "f":
        raise ModelError(f"{path}: gives whole numbers, not scores. Export it without its last step, such as argmax.")
    if facts.kind == "map" and len(shape) not in (2, 3):
        raise ModelError(f"{path}: gives {shape} numbers a tile, which is no map. Check --output and --graph-output.")
    if facts.kind != "map" and len(shape) > 1:
        remedy = "export it with its pooling" if facts.kind == "features" else "give --output map for a segmenter"
        raise ModelError(f"{path}: gives {shape} numbers a tile, not one row. Check --graph-output, or {remedy}.")
    if facts.kind == "features":
        return shape, False
    if len(shape) == 2:
        shape = (*shape, 1)
    names = len(facts.values or facts.classes or ())
    fitting = [axis for axis in (0, -1) if shape[axis] == names or (shape[axis] == 1 and len(facts.classes or ()) == 2)]
    if not fitting:
        flag, noun = ("--values", "value") if facts.kind == "values" else ("--classes", "class")
        raise ModelError(
            f"{path}: has {min(shape[0], shape[-1])} output(s) for {names} {noun} name(s). "
            f"Correct {flag}, or give --output features for an encoder."
        )
    if len(shape) == 3 and len(fitting) == 2:
        raise ModelError(f"{path}: gives {shape} numbers a tile, so the classes could be either axis. Change --tile.")
    return shape, fitting == [0]


def _activation(path: Path, scores: NDArray[np.float64], facts: Facts, by_form: Scores | None) -> Activation:
    """What the network's output still needs. `by_form` is what its last layer shows, if anything."""
    lone = scores.shape[-1] == 1
    bounded = scores.min() >= 0 and scores.max() <= 1 + _SUM_TOLERANCE
    add_up = bounded and np.allclose(scores.sum(axis=-1), 1, atol=_SUM_TOLERANCE)
    exclusive = facts.kind != "values" and not lone
    if bounded and exclusive and not add_up and "probabilities" in (by_form, facts.scores):
        remedy = "Give --output values" if facts.kind == "classes" else "Export it with a softmax, or with one channel"
        raise ModelError(f"{path}: its probabilities do not add up to 1, so several labels can hold at once. {remedy}.")
    if facts.scores == "logits" and by_form == "probabilities":
        raise ModelError(f"{path}: ends in a sigmoid or a softmax, so it gives no logits. Give --scores probabilities.")
    if facts.scores == "probabilities" and not bounded:
        raise ModelError(f"{path}: its outputs are not probabilities. If they are logits, give --scores logits.")
    if facts.kind == "values":
        return "sigmoid" if facts.scores == "logits" else None
    if by_form == "probabilities" and not bounded:
        raise ModelError(f"{path}: only some of its outputs are probabilities. Give --output values.")
    if lone and facts.output is None and facts.scores is None and by_form != "probabilities":
        raise ModelError(
            f"{path}: gives one number a tile, which could be a class's score or a measurement. "
            "Say which with --scores (logits or probabilities), or with --output values."
        )
    stated = facts.scores or (by_form if bounded else "logits")
    if stated is None and (lone or not add_up):
        raise ModelError(f"{path}: its outputs could be logits or probabilities. Say which with --scores.")
    if stated != "logits":
        return None
    return "sigmoid" if lone else "softmax"
