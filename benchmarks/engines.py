"""ONNX Runtime and OpenVINO, on the ONNX export of diffusers' model for one direction and one shape."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import contenders
from .contenders import Call


class _Half(nn.Module):
    def __init__(self, model: nn.Module, task: str) -> None:
        super().__init__()
        self.model, self.run = model, contenders.call(model, task)

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x)


def exported(model: nn.Module, task: str, x: Tensor, folder: Path) -> Path:
    """`model` is in float32. The engines lower the precision themselves."""
    path = folder / "model.onnx"
    for module in model.modules():  # The exporter lacks this mode, which at a factor of 2 is the same as "nearest".
        if isinstance(module, nn.Upsample) and module.mode == "nearest-exact":
            module.mode = "nearest"
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # Of sizes that the trace takes as constants, as is meant.
        torch.onnx.export(
            _Half(model, task).eval(), (x.float(),), str(path), dynamo=False, input_names=["x"], opset_version=18
        )
    _count_axes_from_the_front(path)
    return path


def _count_axes_from_the_front(path: Path) -> None:
    """The exporter writes `movedim(-1, 1)` as a permutation with a negative axis, which the engines refuse."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        for order in (attribute.ints for attribute in node.attribute if attribute.name == "perm"):
            order[:] = [axis % len(order) for axis in order]
    onnx.save(model, path)


def onnxruntime(path: Path, dtype: torch.dtype) -> Call | None:
    """None for bfloat16, which it has no CPU convolutions for."""
    import onnxruntime as ort

    if dtype != torch.float32:
        return None
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # Idle threads would slow the next contender.
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def openvino(path: Path, dtype: torch.dtype) -> Call:
    import openvino as ov

    settings: dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": "f32" if dtype == torch.float32 else "bf16",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = ov.Core().compile_model(str(path), "CPU", settings)
    return lambda x: torch.from_numpy(model(x.float().numpy())[0])


ENGINES = {"onnxruntime": onnxruntime, "openvino": openvino}
