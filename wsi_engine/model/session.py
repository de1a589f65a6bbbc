"""Running an ONNX graph on one core."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

from wsi_engine.errors import ModelError, explain


def one_thread() -> onnxruntime.SessionOptions:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4
    # Without VNNI, the fast 8-bit kernels overflow unnoticed. This picks exact ones there, and only there.
    settings.add_session_config_entry("session.x64quantprecision", "1")
    return settings


def open_session(graph: Path | bytes, settings: onnxruntime.SessionOptions | None = None) -> Any:
    return onnxruntime.InferenceSession(graph, settings or one_thread(), providers=["CPUExecutionProvider"])


def run(session: Any, batch: NDArray[Any], output: str | None = None) -> NDArray[Any]:
    """Feed a graph's only input, and give the output of this name or the first."""
    result: NDArray[Any] = session.run([output] if output else None, {session.get_inputs()[0].name: batch})[0]
    return result


@contextmanager
def foreign_errors(problem: str, remedy: str) -> Iterator[None]:
    """For calls into ONNX, its runtime and PyTorch, whose errors have no common base."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"{problem} ({explain(error)[:400]}). {remedy}") from error
