"""Writing a model as the Caffe files and the config that the NNIE mapper reads."""

from onnxrep.caffe.export import Exported, export_caffe
from onnxrep.caffe.runner import CaffeRunner

__all__ = ["CaffeRunner", "Exported", "export_caffe"]
