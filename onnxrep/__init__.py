"""Turn an exported ONNX training graph into the graph one would deploy."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from onnxrep.api import fuse as fuse
    from onnxrep.api import fuse_file as fuse_file
    from onnxrep.api import fuse_graph as fuse_graph
    from onnxrep.benchmark import bench as bench
    from onnxrep.caffe import export_caffe as export_caffe
    from onnxrep.check.verify import verify as verify
    from onnxrep.errors import CannotCheck as CannotCheck
    from onnxrep.errors import IllegalNodes as IllegalNodes
    from onnxrep.errors import Mismatch as Mismatch
    from onnxrep.errors import OnnxrepError as OnnxrepError
    from onnxrep.errors import Refusal as Refusal
    from onnxrep.errors import Rejected as Rejected
    from onnxrep.errors import TooMuchDrift as TooMuchDrift
    from onnxrep.evaluation import detect as detect
    from onnxrep.evaluation import evaluate as evaluate
    from onnxrep.graph import Draft as Draft
    from onnxrep.graph import Node as Node
    from onnxrep.graph import Tensor as Tensor
    from onnxrep.inspection import inspect as inspect
    from onnxrep.options import Options as Options
    from onnxrep.report import Check as Check
    from onnxrep.report import Report as Report
    from onnxrep.rules import Pass as Pass
    from onnxrep.rules import Phase as Phase
    from onnxrep.rules import rule as rule

# Each is imported on first use, so that a command loads only what it needs.
_EXPORTS = {
    "api": ("fuse", "fuse_file", "fuse_graph"),
    "benchmark": ("bench",),
    "caffe": ("export_caffe",),
    "check.verify": ("verify",),
    "errors": ("CannotCheck", "IllegalNodes", "Mismatch", "OnnxrepError", "Refusal", "Rejected", "TooMuchDrift"),
    "evaluation": ("detect", "evaluate"),
    "graph": ("Draft", "Node", "Tensor"),
    "inspection": ("inspect",),
    "options": ("Options",),
    "report": ("Check", "Report"),
    "rules": ("Pass", "Phase", "rule"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name == "passes":
            return import_module("onnxrep.passes")
        if name not in _HOMES:
            raise AttributeError(f"module 'onnxrep' has no attribute {name!r}")
        return getattr(import_module(f"onnxrep.{_HOMES[name]}"), name)
