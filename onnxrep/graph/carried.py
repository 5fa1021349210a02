"""An onnx-graphsurgeon graph has no metadata, so onnxrep's record travels as a line of its doc string."""

from __future__ import annotations

from onnx import ModelProto

from onnxrep.graph.record import KEY

_MARK = f"\n{KEY} record: "


def doc_with_record(model: ModelProto) -> str:
    entries = (_MARK + entry.value for entry in model.metadata_props if entry.key == KEY)
    return model.graph.doc_string + "".join(entries)


def with_record(model: ModelProto) -> ModelProto:
    """The model, or a copy of it whose record is back in the metadata."""
    doc = model.graph.doc_string
    if not isinstance(doc, str) or _MARK not in doc:  # text that is not UTF-8 comes as bytes
        return model
    before, _, rest = doc.partition(_MARK)
    record, newline, after = rest.partition("\n")
    restored = ModelProto()
    restored.CopyFrom(model)
    restored.graph.doc_string = before + newline + after
    entry = next((each for each in restored.metadata_props if each.key == KEY), None)
    (entry or restored.metadata_props.add(key=KEY)).value = record  # one copied over from the source is older
    return restored
