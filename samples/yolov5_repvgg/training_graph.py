"""Write a torch module as ONNX with every branch and BatchNormalization left in place."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

OPSET = 13


def write_training_graph(
    module: nn.Module,
    example: Tensor,
    path: Path,
    output_names: Sequence[str],
    class_names: Sequence[str],
    dynamic_batch: bool = False,
) -> None:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The TorchScript exporter is deprecated, but it is the one that writes opset 13 directly.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            module.cpu().to(memory_format=torch.contiguous_format).eval(),
            (example,),
            buffer,
            input_names=["images"],
            output_names=list(output_names),
            dynamic_axes={name: {0: "batch"} for name in ("images", *output_names)} if dynamic_batch else None,
            opset_version=OPSET,
            do_constant_folding=False,  # folding would merge each BatchNormalization into its convolution
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(class_names)))})
    onnx.checker.check_model(model, full_check=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
