"""Small networks as other tools write them, and their arithmetic in NumPy."""

import numpy as np
import onnx
from onnx import numpy_helper

from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.model.convert.importer import import_model

SIDE = 16
ANSWERS = {"classes": "tumour,fat,stroma", "lesions": "tumour", "carcinoma": "tumour", "mpp": 1, "scaling": "0..1"}


def weights(outputs=3, pixels=SIDE * SIDE):
    """Every pixel and channel has a weight of its own, so that any mix-up of them shows."""
    return np.random.default_rng(0).normal(0, 0.08, (3 * pixels, outputs)).astype(np.float32)


def parse(signature, body, opset=13, **constants):
    """A graph from ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {signature} {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    return model


def write_onnx(path, outputs=3, shape=("n", 3, SIDE, SIDE), element="float", ending=(), opset=13, gain=1, **more):
    """One dense layer over all pixels, in the order in which they come, and then the operators of `ending`."""
    pixels = int(np.prod([size if isinstance(size, int) else SIDE for size in shape[1:]])) // 3
    constants = {"weights": weights(outputs, pixels) * np.float32(gain)}
    inputs, flatten = f"{element}[{', '.join(map(str, shape))}] tiles", "Flatten(floats)"
    if "reshape" in more:
        constants["shape"], flatten = np.array(more["reshape"]), "Reshape(floats, shape)"
    if opset < 9:
        inputs += f", float[{3 * pixels}, {outputs}] weights"
    body = f"floats = Cast<to = 1>(tiles) rows = {flatten} y0 = MatMul(rows, weights)"
    body += "".join(f" y{index + 1} = {operator}(y{index})" for index, operator in enumerate(ending))
    model = parse(f"({inputs}) => (float[{shape[0]}, {outputs}] y{len(ending)})", body, opset, **constants)
    model.ir_version = 3 if opset < 9 else 9
    onnx.save(model, path, save_as_external_data=more.get("external", False), location="weights.data")
    return path


def tiles(width=SIDE, height=SIDE, count=6):
    return np.random.default_rng(1).integers(0, 256, (count, height, width, 3), np.uint8)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def served(model, pixels, classes):
    """The probabilities of a run, with the classes in this order."""
    return OnnxBackend(model).predict(list(pixels))[:, [model.card.classes.index(name) for name in classes]]


def colour_weights(classes=3):
    return np.random.default_rng(2).normal(0, 4, (3, classes)).astype(np.float32)


def write_segmenter(path, side=64, classes=3, stride=1, crop=0, last=False, ending="", opset=13, gain=None, batch="n"):
    """A pixel's logits are a product of its colour, averaged over `stride` px. `crop` px are lost on each side."""
    kernel = np.zeros((classes, 3, 2 * crop + stride, 2 * crop + stride), np.float32)
    gain = colour_weights(classes) if gain is None else gain
    kernel[:, :, crop : crop + stride, crop : crop + stride] = gain.T[:, :, None, None] / stride**2
    width, height = side if isinstance(side, tuple) else (side, side)
    steps = [f"Conv<strides = [{stride}, {stride}]>(%, kernel)"]
    if last:
        steps = ["Transpose<perm = [0, 3, 1, 2]>(%)", *steps, "Transpose<perm = [0, 2, 3, 1]>(%)"]
    if ending:
        steps.append(f"{ending}(%)")
    body = " ".join(f"y{index + 1} = {step.replace('%', f'y{index}')}" for index, step in enumerate(steps))
    shape = f"{height}, {width}, 3" if last else f"3, {height}, {width}"
    result = "int64" if "ArgMax" in ending else "float"
    signature = f"(float[{batch}, {shape}] y0) => ({result}[{batch}, a, b, c] y{len(steps)})"
    onnx.save(parse(signature, body, opset, kernel=kernel), path)
    return path


def import_kind(kind, folder):
    """A small model of this kind of output, imported into `folder`."""
    source, flags = folder.with_suffix(".onnx"), {"output": kind, "mpp": 1, "scaling": "0..1"}
    if kind == "map":
        return import_model(write_segmenter(source, crop=5), folder, ANSWERS | flags).model
    names = {"values": "a,b,c"} if kind == "values" else {}
    return import_model(write_onnx(source, gain=1000), folder, flags | names).model
