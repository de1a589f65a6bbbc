"""Running an FP16 graph on the CPU with the rounding that FP16 has."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from wsi_engine.model.session import one_thread, open_session


def rounding_session(graph):
    """ONNX Runtime would carry FP32 from one FP16 node to the next, so each result is rounded by two casts here.

    Sums within a node stay in FP32. A GPU may add in FP16, so this is the least error to expect, and no GPU result.
    """
    model = onnx.load_model_from_string(graph)
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name.endswith(":half"):
                if node.op_type == "Cast":
                    node.op_type = "Identity"
                    del node.attribute[:]
                node.output[index] = f"{name}:exact"
                nodes.append(helper.make_node("Cast", [f"{name}:exact"], [f"{name}:16"], to=TensorProto.FLOAT16))
                nodes.append(helper.make_node("Cast", [f"{name}:16"], [name], to=TensorProto.FLOAT))
    weights = [
        numpy_helper.from_array(numpy_helper.to_array(each).astype(np.float32), each.name)
        if each.name.endswith(":half")
        else each
        for each in model.graph.initializer
    ]
    model.graph.CopyFrom(helper.make_graph(nodes, "rounding", model.graph.input, model.graph.output, weights))
    settings = one_thread()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return open_session(model.SerializeToString(), settings)
