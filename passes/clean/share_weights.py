from __future__ import annotations

from onnxrep.graph import Node, Tensor
from onnxrep.graph.storage import LARGE_BYTES, Extent, chunks, to_array
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule

_SAMPLE_BYTES = 128


@rule(phase=Phase.CLEAN, late=True)
def share_weights(node: Node, new: Draft) -> list[Tensor] | None:
    """Store equal weights once.

        before:  Conv(a, w1), Conv(b, w2), where w1 equals w2
        after:   Conv(a, w1), Conv(b, w1)

    It applies from 1 KB on, and not to quantized weights. A weight is read whole only if another of its shape has the
    same bytes in the middle.
    """
    for tensor in node.inputs:
        if tensor.data is not None and tensor.graph is new.graph and tensor not in new.memo:
            new.memo[tensor] = twin = _first_equal(tensor, new)
            if twin is not tensor:
                new.equal[tensor] = twin
    return node.outputs if new.equal else None


def _first_equal(tensor: Tensor, new: Draft) -> Tensor:
    if (tensor.nbytes or 0) < LARGE_BYTES or tensor.pins or any("uantize" in user.op for user in tensor.users):
        return tensor
    key: tuple[object, ...] = (tensor.dtype, tensor.shape)
    for closer_look in (_sample, _digest):
        if (first := new.memo.setdefault(key, tensor)) is tensor:
            return tensor
        if first is not None:  # it was alone so far
            new.memo[key], new.memo[(*key, closer_look(first))] = None, first
        key += (closer_look(tensor),)
    return new.memo.setdefault(key, tensor)


def _sample(tensor: Tensor) -> bytes:
    assert tensor.data is not None
    if isinstance(tensor.data, Extent):
        return tensor.data.read(tensor.data.length // 32 * 16, _SAMPLE_BYTES).tobytes()
    values = to_array(tensor.data)
    start = values.nbytes // 32 * 16 // values.itemsize
    return values.flat[start : start + _SAMPLE_BYTES // values.itemsize].tobytes()


def _digest(tensor: Tensor) -> bytes:
    from hashlib import sha256

    assert tensor.data is not None
    digest = sha256()
    for chunk in chunks(tensor.data if isinstance(tensor.data, Extent) else to_array(tensor.data)):
        digest.update(chunk)
    return digest.digest()
