"""Running an ONNX graph on one core."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from wsi_engine.errors import ModelError, explain

_PRODUCT = bytes.fromhex(
    "08073a5e0a1a0a01610a0162120179220d4d61744d756c496e74656765723a001201675a130a0161120e0a0c080212080a02"
    "08100a0208105a130a0162120e0a0c080312080a0208100a02081062130a0179120e0a0c080612080a0208100a0208104204"
    "0a00100d"
)
"""The ONNX graph y = MatMulInteger(a: uint8[16, 16], b: int8[16, 16]). The core has no library to write one with."""


@cache
def _fast_8_bits_overflow() -> bool:
    """An x86 CPU without VNNI adds pairs of products in 16 bits, and clips the sum without a word. So try it."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    largest = {"a": np.full((16, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)}
    return bool((open_session(_PRODUCT, settings).run(None, largest)[0] != 16 * 255 * 127).any())


def one_thread() -> onnxruntime.SessionOptions:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4
    if _fast_8_bits_overflow():
        settings.add_session_config_entry("session.x64quantprecision", "1")  # exact kernels, at half the speed or less
    # Weights in other files would escape the model's hash, so none may be found on the disk.
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    return settings


def open_session(
    graph: Path | bytes, settings: onnxruntime.SessionOptions | None = None, weights: Path | None = None
) -> Any:
    """`weights` is the one file from which the graph may take weights that it does not hold."""
    settings = settings or one_thread()
    if weights:
        content = np.memmap(weights, mode="r")  # must stay open until the session has copied it
        settings.add_external_initializers_from_files_in_memory([weights.name], [content], [len(content)])
    return onnxruntime.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])


def fold(graph: bytes, folder: Path, weights: Path | None = None) -> bytes:
    """Work out constants and merge batch norms into convolutions, in FP32, so that a weight is rounded only once.

    If the graph has a file of `weights`, the result has one too, in `folder`.
    """
    settings, path = one_thread(), folder / "folded.onnx"
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # standard operators only
    settings.optimized_model_filepath = str(path)
    if weights:
        settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", "folded.data")
    open_session(graph, settings, weights)
    folded = path.read_bytes()
    path.unlink()
    return folded


def run(session: Any, batch: NDArray[Any]) -> NDArray[Any]:
    """Feed a graph's only input, and give its first output."""
    return np.asarray(session.run(None, {session.get_inputs()[0].name: batch})[0])


@contextmanager
def foreign_errors(problem: str, remedy: str) -> Iterator[None]:
    """For calls into ONNX, its runtime and PyTorch, whose errors have no common base."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"{problem} ({explain(error)[:400]}). {remedy}") from error
