"""Weights that lie beside a graph, since an ONNX file holds 2 GiB at most. This module needs the `onnx` package."""

from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import (
    ExternalDataInfo,
    set_external_data,
    uses_external_data,
    write_external_data_tensors,
)

from wsi_engine.model.folder import WEIGHTS_FILE, Model

MAX_GRAPH_BYTES = 2_000_000_000
_MIN_MOVED_BYTES = 1024
"""Smaller tensors stay in the graph: they include shapes, which shape inference must be able to read."""


def move_weights_out(graph: onnx.ModelProto, folder: Path) -> Path | None:
    """Move the graph's weights to a file in `folder` if they are too large for it. Returns that file, if it exists."""
    path = folder / WEIGHTS_FILE
    sizes = [len(tensor.raw_data) for tensor in graph.graph.initializer]
    if sum(sizes) > MAX_GRAPH_BYTES:
        path.touch()  # onnx would make a file that only its owner can read
        for tensor, size in zip(graph.graph.initializer, sizes, strict=True):
            if size >= _MIN_MOVED_BYTES:
                set_external_data(tensor, path.name)
        write_external_data_tensors(graph, str(folder))
    return path if path.exists() else None


def load_graph(model: Model) -> onnx.ModelProto:
    """A model's graph with its weights in it. Raises ValueError if the graph looks for them in another file."""
    graph = onnx.load_model_from_string(model.graph_path.read_bytes())
    # Not onnx's own loader: it would follow other names too, and refuses the links that the hub's cache is made of.
    for tensor in filter(uses_external_data, graph.graph.initializer):
        place = ExternalDataInfo(tensor)
        if model.weights_path is None or place.location != WEIGHTS_FILE:
            raise ValueError(f"its weights are in {place.location}, which is not part of the model")
        tensor.raw_data = np.memmap(model.weights_path, mode="r")[place.offset :][: place.length].tobytes()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return graph
