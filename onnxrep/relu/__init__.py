"""`--relu`: swapping activations for Relu, fitting the result to the original, and bounding how far it drifts."""

from onnxrep.relu.swap import DEFAULT_MAX_DRIFT, swap_activations

__all__ = ["DEFAULT_MAX_DRIFT", "swap_activations"]
