"""Where a map's taps lie along one spatial axis, and when two such windows combine."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, lcm
from typing import NamedTuple

from onnxrep.errors import Refusal

LONGEST_PERIOD = 4096
CONSTANT = "constant"


class NotExact(Refusal):
    """No single map equals the combination."""


class ReadsPastEdge(NotExact):
    """Not exact whatever the weights are, so no longer chain through the same pair is exact either."""


class Axis(NamedTuple):
    """Output `p` reads the inputs `stride * p - before + dilation * tap`. Negative padding crops.

    A transposed window is the same with the roles swapped: input `p` is written to those outputs.
    """

    size: int | None  # of the input; None when it is dynamic
    kernel: int = 1
    dilation: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    multiple: int = 1  # the graph only runs at dynamic sizes that this divides
    mode: str = CONSTANT  # of the padding; or reflect, edge or wrap, which repeat the input
    transposed: bool = False

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def spacing(self) -> int:
        """The distance between taps; 0, which every number divides, for a single tap."""
        return self.dilation if self.kernel > 1 else 0

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.stride == 1 and self.before == self.after == 0 and not self.transposed

    def extent(self, size: int) -> int:
        if self.transposed:
            return (size - 1) * self.stride + self.span - self.before - self.after
        return (size + self.before + self.after - self.span) // self.stride + 1

    def sizes(self, period: int) -> Sequence[int]:
        """Input sizes that stand for all: whatever is asked of a dynamic size repeats with the stride."""
        if self.size is not None:
            return (self.size,)
        period = lcm(period, self.multiple)
        if period > LONGEST_PERIOD:
            raise ReadsPastEdge(f"the stride is over {LONGEST_PERIOD} at a dynamic size")
        return range(period << 20, (period << 20) + period, self.multiple)

    def same_extent(self, other: Axis) -> bool:
        same_step = (self.stride, self.transposed) == (other.stride, other.transposed)
        return same_step and all(self.extent(n) == other.extent(n) for n in self.sizes(self.stride))

    def reads_after(self, size: int) -> bool:
        return (self.extent(size) - 1) * self.stride - self.before + self.span > size

    def reads_outside(self) -> bool:
        if self.transposed:  # between the pixels too
            return True
        return self.before > 0 or (self.after > 0 and any(self.reads_after(n) for n in self.sizes(self.stride)))

    def mirrored(self) -> Axis:
        """At stride 1, a transposed window is a plain one with its taps in reverse, and the other way round."""
        reach = self.span - 1
        return self._replace(before=reach - self.before, after=reach - self.after, transposed=not self.transposed)

    def without_cropping(self) -> Axis:
        """The same window with padding that a convolution can state, symmetric where that is equal."""
        if self.before >= 0:
            for after in (self.before, max(self.after, 0)):
                if after == self.after or self.same_extent(self._replace(after=after)):
                    return self._replace(after=after)
        raise NotExact("it crops its input, which a convolution cannot")


def chained(first: Axis, second: Axis) -> Axis:
    """The window of `second` over the output of `first`."""
    if first.transposed or second.transposed or first.mode != CONSTANT or second.mode != CONSTANT:
        if first.is_pointwise:
            return second._replace(size=first.size)
        if first.transposed and second.kernel == second.stride == 1 and max(second.before, second.after) <= 0:
            return first._replace(before=first.before - second.before, after=first.after - second.after)
        if first.transposed or second.transposed:
            raise ReadsPastEdge("a transposed convolution composes only with operators that read a single pixel")
        if max(second.before, second.after) > 0:
            raise ReadsPastEdge(_PADDING_BETWEEN)
    if second.before > 0 and first.span - first.before > first.stride:
        raise ReadsPastEdge(_PADDING_BETWEEN)
    if second.after > 0:
        for size in first.sizes(first.stride * second.stride):
            extent = first.extent(size)
            if second.reads_after(extent) and extent * first.stride - first.before < size:
                raise ReadsPastEdge(_PADDING_BETWEEN)
    dilation = gcd(first.spacing, first.stride * second.spacing) or 1
    span = first.span + first.stride * (second.span - 1)
    return Axis(
        first.size,
        (span - 1) // dilation + 1,
        dilation,
        first.stride * second.stride,
        first.before + first.stride * second.before,
        first.after + first.stride * second.after,
        lcm(first.multiple, second.multiple) if first.is_pointwise else first.multiple,
        first.mode,
    )


def covering(axes: Sequence[Axis]) -> Axis:
    """The smallest window that holds every tap of windows over one input."""
    first = axes[0]
    if not all(first.same_extent(axis) for axis in axes[1:]):
        raise NotExact("the branches differ in stride or output size")
    before = max(axis.before for axis in axes)
    span = before + max(axis.span - axis.before for axis in axes)
    dilation = gcd(*(gcd(axis.spacing, before - axis.before) for axis in axes)) or 1
    after = first.before + first.after - first.span + span - before
    cover = first._replace(kernel=(span - 1) // dilation + 1, dilation=dilation, before=before, after=after)
    if not (repeating := [axis for axis in axes if axis.mode != CONSTANT]):
        return cover
    # A mirror cannot reach further than the input is long, so the border stays as narrow as a branch had it.
    widest = max(repeating, key=lambda axis: axis.after)
    cover = cover._replace(
        mode=widest.mode, after=min(axis.after + span - before - axis.span + axis.before for axis in axes)
    )
    if any(axis.mode != widest.mode and axis.reads_outside() for axis in axes) or cover.after > max(widest.after, 0):
        raise NotExact("the branches fill their borders in different ways")
    return cover


def where_extents_agree(axes: Sequence[Axis]) -> list[Axis]:
    """Use that a Concat only runs where its inputs are equally long: `x[0::2]` beside `x[1::2]` means even sizes."""
    first = axes[0]
    agreeing = [n for n in first.sizes(first.stride) if len({axis.extent(n) for axis in axes}) == 1]
    if first.size is None and len(agreeing) == 1 and agreeing[0] % first.stride == 0:
        return [axis._replace(multiple=lcm(axis.multiple, first.stride)) for axis in axes]
    return list(axes)


_PADDING_BETWEEN = "the second operator pads the first one's output, where one convolution would read real pixels"
