"""Writing a model as the Caffe files and the config that the NNIE mapper reads."""

from onnxrep.export.caffe.export import Exported, export_caffe
from onnxrep.export.caffe.runner import CaffeRunner

__all__ = ["CaffeRunner", "Exported", "export_caffe"]
