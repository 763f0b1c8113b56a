"""ONNX Runtime's int8 operators on the layers of a `.rtn` file, with random weights."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Bytes = NDArray[np.uint8]
BATCHES = (32, 256, 2048)


@dataclass(frozen=True)
class Layer:
    """Filters and a max-pool, or with a size of 0 logistic units that see the whole input."""

    filters: int
    size: int = 0
    pool: int = 1


def session(shape: tuple[int, ...], layers: list[Layer]) -> onnxruntime.InferenceSession:
    """From images with their channels last, as its fastest kernels take them, to floats."""
    random = np.random.default_rng(0)
    constants = {"scale": np.float32(1 / 255), "zero": np.uint8(0), "flat": np.array([0, -1])}
    constants |= {"wide": np.float32(16 / 255), "middle": np.uint8(128)}
    nodes: list[onnx.NodeProto] = []

    def add(kind: str, *inputs: str, **keys: Any) -> None:
        last = nodes[-1].output[0] if nodes else "images"
        nodes.append(helper.make_node(kind, [last, *inputs], [f"n{len(nodes)}"], **keys))

    height, width, channels = shape
    for index, layer in enumerate(layers):
        names = [f"{part}{index}" for part in ("weights", "scales", "zeros", "bias")]
        depth = (layer.size**2 or height * width) * channels
        weights = random.integers(-127, 128, (layer.filters, depth), dtype=np.int8)
        scales = np.full(layer.filters, 0.01 / depth**0.5, np.float32)
        if layer.size:
            weights = weights.reshape(-1, channels, layer.size, layer.size)
            add("Transpose", perm=[0, 3, 1, 2])
            add("QLinearConv", "scale", "zero", *names[:3], "scale", "zero", names[3])
            if layer.pool > 1:
                add("MaxPool", kernel_shape=[layer.pool] * 2, strides=[layer.pool] * 2)
            add("Transpose", perm=[0, 2, 3, 1])
            height, width = ((side - layer.size + 1) // layer.pool for side in (height, width))
        else:
            add("Reshape", "flat")
            add(
                "QGemm", "scale", "zero", *names, "wide", "middle", transB=1, domain="com.microsoft"
            )
            add("QLinearSigmoid", "wide", "middle", "scale", "zero", domain="com.microsoft")
            height = width = 1
        zeros, channels = np.zeros(layer.filters, np.int8), layer.filters
        constants |= dict(zip(names, (weights, scales, zeros, zeros.astype(np.int32)), strict=True))
    add("DequantizeLinear", "scale", "zero")

    graph = helper.make_graph(
        nodes,
        "layers",
        [helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, ["count", *shape])],
        [helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def seconds(images: Path, layers: list[Layer], output: Path, runs: int = 2) -> float:
    """Its best time at any batch size to read the images, and write and sync their features.

    Starting Python and making the session are not counted.
    """
    made = session(np.load(images, mmap_mode="r").shape[1:], layers)
    times = []
    for batch in BATCHES * runs:
        output.unlink(missing_ok=True)
        start = time.perf_counter()
        pixels: Bytes = np.load(images)
        with output.open("wb") as file:
            for first in range(0, len(pixels), batch):
                file.write(made.run(None, {"images": pixels[first : first + batch]})[0].data)
            file.flush()
            os.fsync(file.fileno())
        times.append(time.perf_counter() - start)
    return min(times)
