"""Each tensor's type, shape and constness, node by node.

Sizes come from the graph's inputs alone. The shapes that a file declares for inner tensors go stale when someone makes
an input dynamic, and trusting them would bake the old size into the result.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxrep.graph.evaluate import LARGEST_VALUE, NUMPY_OPS, CannotEvaluate, evaluate
from onnxrep.graph.ir import Graph, Node, Shape, Tensor
from onnxrep.graph.shapes import MOST_AXES, SHAPE_RULES, as_shape
from onnxrep.graph.storage import NUMPY_TYPES, ONNX_TYPES

RANDOM_OPS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)
_UNRELIABLE = frozenset({"AveragePool", "Attention"})  # onnxruntime departs from the standard in their corner cases
NEVER_CONSTANT = RANDOM_OPS | _UNRELIABLE | {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Dropout"}
# Their result's size does not follow from their inputs' sizes, so it is inferred before they are computed.
_EXPANDING = frozenset({"ConstantOfShape", "Expand", "Range", "Tile", "Pad"})
_MOVES_DIMS = frozenset({"Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity"})
_COMBINES_DIMS = frozenset({"Concat", "Add", "Sub", "Mul", "Div"})
_SMALL = 256  # elements


def infer_graph(graph: Graph) -> None:
    """Infer every tensor of a graph and its bodies, again if a node told something about its own input."""
    for _ in range(2):
        learned = False
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                learned |= _learn_input(node)
                infer(node)
        if not learned:
            return


def infer(node: Node) -> None:
    for body in node.bodies:
        infer_graph(body)
    if node.op == "CastLike" and node.inputs[0].is_constant and node.inputs[1].dtype in NUMPY_TYPES:
        _make_cast(node)
    try:
        if "::" in node.op or node.bodies:
            _take_declared(node)
        elif not _compute_small(node):
            _infer_types(node)
            _infer_constness(node)
    except (ValueError, TypeError, IndexError, KeyError, ArithmeticError, onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError, RuntimeError):  # fmt: skip
        # It cannot run as it stands, which is legal in a branch that is never taken.
        node.op = f"::{node.op}"
        _take_declared(node)


def _make_cast(node: Node) -> None:
    """A constant that takes only its type from an activation is still a constant."""
    like = node.inputs.pop()
    node.op, node.attrs, node.proto = "Cast", {"to": like.dtype}, None
    if like is node.inputs[0] and node in like.users:
        like.users[node] = 1
    else:
        like.users.pop(node, None)


def declared(info: onnx.ValueInfoProto | None) -> tuple[int, Shape | None]:
    if info is None or not info.type.HasField("tensor_type"):
        return 0, None
    return _from_type(info.type)


def _from_type(kind: onnx.TypeProto, smallest: int = 1) -> tuple[int, Shape | None]:
    tensor = kind.tensor_type
    if not tensor.HasField("shape"):
        return tensor.elem_type, None
    sizes = (d.dim_value if d.HasField("dim_value") and d.dim_value >= smallest else None for d in tensor.shape.dim)
    return tensor.elem_type, tuple(sizes)


def take_declared_rank(tensor: Tensor) -> None:
    dtype, shape = declared(tensor.info)
    _refine(tensor, dtype, None if shape is None else (None,) * len(shape))


def _take_declared(node: Node) -> None:
    for tensor in node.outputs:
        take_declared_rank(tensor)


def _refine(tensor: Tensor, dtype: int, shape: Shape | None) -> None:
    tensor.dtype = dtype or tensor.dtype
    old = tensor.shape
    if shape is not None and old is not None and old != shape and len(old) == len(shape):
        shape = tuple(m if n is None else n for m, n in zip(old, shape))
    if shape is not None:
        tensor.shape = shape


def _learn_input(node: Node) -> bool:
    """A convolution's weight gives the type, rank and channels of an input that was unknown."""
    if node.op != "Conv":
        return False
    x, weight = node.inputs[:2]
    known = x.shape is not None and (len(x.shape) < 2 or x.shape[1] is not None) and x.dtype
    if known or x.graph is not node.graph or not weight.size or weight.shape is None or len(weight.shape) < 3:
        return False
    _refine(x, weight.dtype, (None, weight.shape[1] * node.attrs.get("group", 1), *[None] * (len(weight.shape) - 2)))
    return True


def _set_value(tensor: Tensor, value: np.ndarray) -> None:
    tensor.dtype, tensor.shape, tensor.cached, tensor.is_constant = ONNX_TYPES[value.dtype], value.shape, value, True


def _set_dims(tensor: Tensor, dims: np.ndarray) -> None:
    if np.isnan(dims).any():
        tensor.dtype, tensor.shape, tensor.dims = TensorProto.INT64, dims.shape, dims
    else:
        _set_value(tensor, dims.astype(np.int64))


def _compute_small(node: Node) -> bool:
    """Shape arithmetic is computed at once, as far as it is static, since other shapes depend on it."""
    op, inputs = node.op, node.inputs
    if op == "Shape" and (shape := inputs[0].shape) is not None:
        shape = shape[node.attrs.get("start") : node.attrs.get("end")]
        if None in shape:
            _set_dims(node.output, np.array(shape, np.float64))
        else:
            _set_value(node.output, np.array(shape, np.int64))
        return True
    if op == "Size" and (size := inputs[0].size) is not None:
        _set_value(node.output, np.array(size, np.int64))
        return True
    if op not in NUMPY_OPS or op in _EXPANDING:
        return False
    values, partial = [], False
    for i, tensor in enumerate(inputs):
        if tensor.is_constant and (tensor.cached is not None or (tensor.size or 0) <= _SMALL):
            value = tensor.value
        elif tensor.dims is not None and (op in _COMBINES_DIMS or (i == 0 and op in (*_MOVES_DIMS, "Cast"))):
            value, partial = tensor.dims, True
        else:
            return False
        if value is None or value.size > _SMALL:
            return False
        values.append(value)
    try:
        if not partial:
            _set_value(node.output, evaluate(node, values)[0])
        elif op == "Cast" and node.attrs["to"] == TensorProto.INT64:
            _set_dims(node.output, values[0])
        elif op != "Cast" and not any((np.abs(v) >= 2**26).any() for v in values if op in _COMBINES_DIMS):
            values = [v.astype(np.float64) for v in values] if op in _COMBINES_DIMS else values
            _set_dims(node.output, np.trunc(evaluate(node, values)[0]))
        else:
            return False
    except CannotEvaluate:
        return False
    return True


def _infer_types(node: Node) -> None:
    first = node.inputs[0] if node.inputs else None
    rule = SHAPE_RULES.get(node.op)
    if rule and first and first.shape is not None and (len(node.outputs) == 1 or node.op == "MaxPool"):
        shape = rule(node, first.shape)
        if shape is not None:
            _require_sizes(shape)
            for tensor, dtype in zip(node.outputs, (first.dtype, TensorProto.INT64)):
                _refine(tensor, dtype, shape)
            return
    if node.op == "ConstantOfShape" and first:
        dtype = node.attrs["value"].data_type if "value" in node.attrs else TensorProto.FLOAT
        _require_sizes(shape := as_shape(first))
        _refine(node.output, dtype, shape)
        return
    if all(tensor.dtype or not tensor.name for tensor in node.inputs):
        for tensor, (dtype, shape) in zip(node.outputs, _ask_onnx(node)):
            _refine(tensor, dtype, shape)
    for tensor in node.outputs:
        if tensor.shape is None:
            take_declared_rank(tensor)


def _require_sizes(shape: Shape | None) -> None:
    if any(n is not None and (isinstance(n, bool | float) or not 0 <= n < 2**63) for n in shape or ()):
        raise ValueError("no tensor has such a size")


def _ask_onnx(node: Node) -> list[tuple[int, Shape | None]]:
    graph = node.graph
    values = [t.value if t.is_constant and (t.size or 0) <= MOST_AXES else None for t in node.inputs]
    facts = [(t.dtype, t.shape, None if v is None else v.tobytes()) for t, v in zip(node.inputs, values)]
    # Nodes with equal attributes share one dictionary, which the memo keeps alive.
    key = (node.op, id(node.attrs), graph.opset, len(node.outputs), *facts)
    if key not in graph.model.inferred:
        inputs = [f"in{i}" if tensor.dtype else "" for i, tensor in enumerate(node.inputs)]
        outputs = [f"out{i}" for i in range(len(node.outputs))]
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op, graph.opset),
            helper.make_node(node.op, inputs, outputs, **node.attrs),
            {name: helper.make_tensor_type_proto(t.dtype, t.shape) for name, t in zip(inputs, node.inputs) if name},
            {name: numpy_helper.from_array(v, name) for name, v in zip(inputs, values) if v is not None},
            opset_imports=[helper.make_opsetid("", graph.opset)],
        )
        found = [_from_type(types[name], smallest=0) if name in types else (0, None) for name in outputs]
        graph.model.inferred[key] = found, node.attrs
    return graph.model.inferred[key][0]


def _infer_constness(node: Node) -> None:
    if node.op in NEVER_CONSTANT or not all(t.is_constant or t is node.graph.omitted for t in node.inputs):
        return
    if all(t.dtype in NUMPY_TYPES and t.nbytes is not None and t.nbytes <= LARGEST_VALUE for t in node.outputs):
        for tensor in node.outputs:
            tensor.is_constant = True
