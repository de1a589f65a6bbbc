from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.backends.rounding import rounding_session
from tests.model import foreign
from wsi_engine.backends.half import to_half
from wsi_engine.model.convert.importer import import_model
from wsi_engine.model.session import fold, open_session, run


def convert(graph):
    half = to_half(graph, Path())
    onnx.checker.check_model(half, full_check=True)
    kinds = [(node.op_type, node.output[0].endswith(":half")) for node in half.graph.node if node.op_type != "Cast"]
    return half, {kind for kind, is_half in kinds if is_half}, {kind for kind, is_half in kinds if not is_half}


def parse(body, weight=1.0):
    body = f"x = Cast<to = 1>(tiles) maps = MatMul(x, w) {body} out = ReduceMean<axes = [1, 2], keepdims = 0>(last)"
    signature = "(uint8[n, 4, 4, 3] tiles) => (float[n, 3] out)"
    return foreign.parse(signature, body, 17, w=np.eye(3, dtype=np.float32) * weight).SerializeToString()


def test_feature_maps_are_halved_and_statistics_and_the_machine_are_not(models, tmp_path):
    half, halved, kept = convert(fold(models("svm").graph_path.read_bytes(), tmp_path))
    assert {"Conv", "MaxPool", "Relu"} <= halved
    assert {"ReduceMean", "Gemm", "Exp", "Log", "Softmax"} <= kept - halved
    types = [each.type.tensor_type.elem_type for each in (*half.graph.input, *half.graph.output)]
    assert types == [onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT]


def test_batch_norms_are_merged_before_the_weights_are_rounded(models, tmp_path):
    stored = models("small").graph_path.read_bytes()
    assert b"BatchNormalization" in stored
    half, halved, kept = convert(fold(stored, tmp_path))
    assert "BatchNormalization" not in halved | kept and "Conv" not in kept
    assert sum(node.op_type == "Cast" for node in half.graph.node) <= 5


def test_an_imported_model_resizes_its_tiles_as_exactly_as_in_fp32(tmp_path):
    flags = foreign.ANSWERS | {"tile": 25, "resize": foreign.SIDE}
    model = import_model(foreign.write_onnx(tmp_path / "a.onnx"), tmp_path / "model", flags).model
    half, _, _ = convert(fold(model.graph_path.read_bytes(), tmp_path))
    tiles = foreign.tiles(25, 25)
    expected = run(open_session(model.graph_path), tiles)
    assert np.abs(run(rounding_session(half.SerializeToString()), tiles) - expected).max() < 1e-5


BRANCH = "t () => (float[n, 4, 4, 3] r) { r = Relu(maps) }"


@pytest.mark.parametrize(
    ("body", "weight", "expected"),
    [
        ("last = Relu(maps)", 1, {"MatMul", "Relu"}),
        ("last = Mul(maps, maps)", 2, {"MatMul"}),
        ("last = Relu(maps)", 1e6, set()),
        (
            f"c = Constant<value = bool {{1}}>() last = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(c)",
            1,
            {"MatMul"},
        ),
    ],
    ids=["plain", "square", "huge weight", "branch"],
)
def test_what_would_overflow_or_is_unknown_stays_in_fp32(body, weight, expected):
    model, tiles = parse(body, weight), np.full((2, 4, 4, 3), 255, np.uint8)
    half, halved, _ = convert(model)
    assert halved == expected
    found = run(rounding_session(half.SerializeToString()), tiles)
    assert np.array_equal(found, run(open_session(model), tiles))


def test_the_tests_own_rounding_is_that_of_fp16():
    half, _, _ = convert(parse("last = Relu(maps)", 9))
    found = run(rounding_session(half.SerializeToString()), np.full((1, 4, 4, 3), 255, np.uint8))
    assert found[0, 0] == 2296  # 9 x 255 is 2295
