"""From a graph that was exported in training mode to its inference form."""

from __future__ import annotations

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model, Node, Tensor
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.driver import Driver
from onnxrep.rewrite.rule import Phase, rule


def to_inference(model: Model) -> None:
    """Make batch norms use their running statistics and Dropout drop nothing, and note it for the report.

    Only a norm in training mode shows that the export was. Without one, Dropout that is on may be meant, and stays.
    """
    nodes = [node for graph in model.graphs() for node in graph.nodes if node.op in ("BatchNormalization", "Dropout")]
    training = [node for node in nodes if _is_training(node)]
    norms = sum(node.op == "BatchNormalization" for node in training)
    if norms:
        Driver(model).run([inference_mode])
        model.notes.append(
            f"The graph was exported in training mode: {norms} batch norms now use their running statistics, "
            f"and {len(training) - norms} Dropouts are off."
        )
    elif training:
        model.notes.append(
            f"Kept {len(training)} Dropouts that are switched on, such as {training[0].label!r}, so the outputs are "
            "random. If that is not meant, export the model in eval mode."
        )
    fresh = [node for node in nodes if node.op == "BatchNormalization" and _was_never_updated(node)]
    if fresh:
        model.warnings.append(
            f"{len(fresh)} batch norms, such as {fresh[0].label!r}, have mean 0 and variance 1, as if they had never "
            "seen data. Re-estimate their statistics before the export."
        )


def _is_training(node: Node) -> bool:
    if node.op == "Dropout":
        return bool(node.argument(2, "training_mode")) and node.argument(1, "ratio", 0.5) != 0
    return len(node.outputs) > 1 or bool(node.attrs.get("training_mode"))


def _was_never_updated(norm: Node) -> bool:
    variance = norm.inputs[4].value
    if variance is None or not (variance == 1).all():
        return False
    mean = norm.inputs[3].value
    return mean is not None and not mean.any()


@rule(("BatchNormalization", "Dropout"), Phase.CLEAN, exact=False)
def inference_mode(node: Node, new: Draft) -> list[Tensor] | None:
    if not _is_training(node):
        return None
    read = [tensor.name for tensor in node.outputs[1:] if tensor.users or tensor.pins]
    if node.op == "Dropout":
        return new.ops("Dropout", node.inputs[0], outputs=1 + len(read), name=node.name)
    if read:
        raise OnnxrepError(
            f"the batch statistics {read[0]!r} of {node.label!r} are read elsewhere, so the graph has no inference "
            "form; export it in eval mode"
        )
    kept = {key: value for key, value in node.attrs.items() if key != "training_mode"}
    return [new.op(node.op, *node.inputs, name=node.name, **kept)]
