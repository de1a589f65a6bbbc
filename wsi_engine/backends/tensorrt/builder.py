"""From a model's ONNX graph to a serialised TensorRT engine."""

import logging
import tempfile
from pathlib import Path

from wsi_engine.backends.base import GpuMemoryError, Precision, PrecisionError
from wsi_engine.backends.batching import batch_for
from wsi_engine.backends.half import to_half
from wsi_engine.backends.tensorrt.library import Library
from wsi_engine.errors import BackendError
from wsi_engine.model import GRAPH_FILE, Card, Model
from wsi_engine.model.session import fold, foreign_errors
from wsi_engine.model.weights import move_weights_out

_log = logging.getLogger(__name__)


def build_engine(library: Library, model: Model, precision: Precision) -> bytes:
    """An engine for batches from one tile up. The builder tries its kernels on the GPU, so it too can lack memory."""
    with tempfile.TemporaryDirectory() as folder:
        path, batch = _write_graph(model, precision, Path(folder)), batch_for(model.card)
        while True:
            try:
                return _build(library, path, model.card, batch)
            except BackendError as error:
                if not isinstance(error, GpuMemoryError) or batch == 1:
                    raise PrecisionError(f"{model.graph_path}: {error}. Use --backend torch or onnx.") from error
            batch //= 2
            _log.warning("The GPU ran out of memory; compiling for batches of %d.", batch)


def _write_graph(model: Model, precision: Precision, folder: Path) -> Path:
    with foreign_errors(f"{model.graph_path}: cannot be prepared for TensorRT", "Use --backend torch or onnx."):
        graph = fold(model.graph_path.read_bytes(), folder, model.weights_path)
        if precision == "fp16":
            half = to_half(graph, folder)
            move_weights_out(half, folder)
            graph = half.SerializeToString()
        (folder / GRAPH_FILE).write_bytes(graph)
    return folder / GRAPH_FILE


def _build(library: Library, path: Path, card: Card, batch: int) -> bytes:
    trt = library.trt
    library.messages.clear()
    try:
        builder = trt.Builder(library.logger)
    except TypeError:  # how the bindings say that the library gave them no builder
        builder = None
    library.require(builder, "start on this GPU")
    # Version 10 must be told to keep the graph's types. Version 11 always does, and still takes the flag.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, graph = trt.OnnxParser(network, library.logger), path.read_bytes()
    if not parser.parse(graph, str(path)):
        problems = "; ".join(" ".join(parser.get_error(index).desc().split()) for index in range(parser.num_errors))
        raise BackendError(f"TensorRT cannot read this graph ({problems[:300]})")
    tiles, tile = network.get_input(0), (card.tile_height_px, card.tile_width_px, 3)
    if tiles.shape[0] == 1:  # a graph from elsewhere may take only one tile at a time
        batch = 1
    profile = builder.create_optimization_profile()
    profile.set_shape(tiles.name, (1, *tile), (batch, *tile), (batch, *tile))
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    config.clear_flag(trt.BuilderFlag.TF32)  # or what is kept in FP32 would have no more digits than FP16
    return bytes(library.require(builder.build_serialized_network(network, config), "build an engine"))
