"""The built-in passes, one in a file of its name. Each is imported from here, on first use."""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module

from onnxrep.rewrite.rule import Pass

_KINDS = ("clean", "merge", "approximate", "int8", "lower")
_HOMES = {
    name[:-3]: kind
    for kind in _KINDS
    for name in sorted(os.listdir(os.path.join(os.path.dirname(__file__), kind)))
    if name.endswith(".py") and name[0].isalpha()
}


def __getattr__(name: str) -> Pass:
    if name not in _HOMES:
        raise AttributeError(f"there is no pass {name!r}")
    return getattr(import_module(f"onnxrep.passes.{_HOMES[name]}.{name}"), name)


# Every pass in clean/ and merge/ is a default one. In each folder, these go first.
_FIRST = """fold_constants inline_ifs unpack_sequences remove_no_ops unwrap_norms simplify_reshapes merge_reshapes
    sum_before_reshape share_weights merge_branches fold_norms compose_chains fold_into_linear
    convolve_before_resize"""
DEFAULT = tuple(
    __getattr__(name)
    for kind in ("clean", "merge")
    for name in dict.fromkeys([*_FIRST.split(), *_HOMES])
    if _HOMES.get(name) == kind
)


@cache
def lowerings() -> list[Pass]:
    from onnxrep.rewrite.lowering import in_order

    return in_order([__getattr__(name) for name, kind in _HOMES.items() if kind == "lower"])


def built_in() -> list[Pass]:
    """By phase, and the default ones in the order in which they run."""
    return sorted(dict.fromkeys([*DEFAULT, *map(__getattr__, sorted(_HOMES))]), key=lambda each: each.phase)
