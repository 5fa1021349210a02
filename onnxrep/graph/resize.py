"""The one reading of a Resize or an Upsample. It lies here because inference needs it; import it from `ops`."""

from __future__ import annotations

from typing import NamedTuple

from onnxrep.graph.ir import Node, Tensor


class Resize(NamedTuple):
    """Its settings at any opset, with the defaults filled in."""

    axes: list[int]  # that `scales` or `sizes` speak of, none negative
    scales: list[float] | None  # None when sizes are given, or the scales are computed at run time
    sizes: Tensor | None
    mode: str  # nearest, linear or cubic
    transform: str  # of the coordinates
    rounding: str  # of nearest
    stretches: bool  # to the sizes, rather than keeping the aspect ratio
    antialias: bool
    excludes_outside: bool
    cubic_coefficient: float

    @classmethod
    def of(cls, node: Node) -> Resize:
        get, rank = node.attrs.get, node.inputs[0].rank or 1
        is_old = node.op == "Upsample" or node.graph.opset < 11  # then only the mode is a choice
        sizes = given if (given := node.input(3)) and given.size != 0 else None
        return cls(
            [axis % rank for axis in get("axes", range(rank))],
            None if sizes else node.argument(1 if is_old else 2, "scales") or None,
            sizes,
            get("mode", "nearest").replace("bilinear", "linear"),
            get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"),
            get("nearest_mode", "floor" if is_old else "round_prefer_floor"),
            get("keep_aspect_ratio_policy", "stretch") == "stretch",
            bool(get("antialias")),
            bool(get("exclude_outside")),
            get("cubic_coeff_a", -0.75),
        )

    @property
    def crops(self) -> bool:
        return self.transform == "tf_crop_and_resize"
