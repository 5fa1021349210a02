"""The built-in passes, one in a file. Those that always run are here; the others are imported when asked for."""

from onnxrep.passes.compose_chains import compose_chains
from onnxrep.passes.convolve_before_resize import convolve_before_resize
from onnxrep.passes.fold_constants import fold_constants
from onnxrep.passes.fold_into_linear import fold_into_linear
from onnxrep.passes.fold_norms import fold_norms
from onnxrep.passes.merge_branches import merge_branches
from onnxrep.passes.merge_reshapes import merge_reshapes
from onnxrep.passes.remove_no_ops import remove_no_ops
from onnxrep.passes.simplify_reshapes import simplify_reshapes
from onnxrep.passes.sum_before_reshape import sum_before_reshape
from onnxrep.passes.unwrap_norms import unwrap_norms

DEFAULT = (
    fold_constants,
    remove_no_ops,
    unwrap_norms,
    simplify_reshapes,
    merge_reshapes,
    sum_before_reshape,
    merge_branches,
    fold_norms,
    compose_chains,
    fold_into_linear,
    convolve_before_resize,
)
