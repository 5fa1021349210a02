"""Random arithmetic on saturated inputs, with constants of very different size and the check off.

Each element is judged alone. Beside the graph runs a bound on the error, which is zero wherever the source
cancels exactly, so a result may not hide a lost term behind the large elements of its tensor.
"""

from typing import NamedTuple

import numpy as np
from graphs import Net, run
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import onnxrep

SHAPE = (1, 4, 2, 2)


class Value(NamedTuple):
    name: str
    exact: np.ndarray
    error: np.ndarray


class Arithmetic:
    def __init__(self, seed, dtype):
        self.rng, self.dtype, self.net = np.random.default_rng(seed), dtype, Net(SHAPE, dtype=dtype)
        self.decades, self.tolerance = (9, 2e-4) if dtype == np.float32 else (3, 3e-2)
        self.top = self.stored(self.pick([1, 1, 1, 6, 255, 0.3, 1000]))
        self.feed = self.top * np.broadcast_to([[1, 1], [1, 0]], SHAPE)
        self.x = Value(self.net.x, self.feed, np.zeros(SHAPE))
        self.in_range = True

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def stored(self, values):
        return np.asarray(values, self.dtype).astype(np.float64)

    def constant(self, values):
        return Value(self.net.constant(self.stored(values)), self.stored(values), np.zeros(()))

    def any_size(self):
        size = 10.0 ** self.rng.integers(-self.decades, self.decades + 1) * self.pick([1, 1, -1])
        return self.constant(size * self.pick([1.0, self.rng.uniform(1, 3, (4, 1, 1))]))

    def rounded(self, name, exact, error):
        kind = np.finfo(self.dtype)
        self.in_range &= bool(((exact == 0) | ((abs(exact) > kind.tiny) & (abs(exact) < kind.max / 2))).all())
        return Value(name, exact, error + (self.stored(exact) != exact) * 8 * float(kind.eps) * np.abs(exact))

    def apply(self, op, a, b):
        exact = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}[op](a.exact, b.exact)
        error = a.error * np.abs(b.exact) if op == "Mul" else a.error + b.error + self.tolerance * np.abs(exact)
        return self.rounded(self.net.op(op, a.name, b.name), exact, error)

    def cancel(self, y):
        """What saturates is taken from its top: `1 - p`."""
        return self.apply("Sub", *[y, self.constant(y.exact[0, :, :1, :1])][:: self.pick([1, -1])])

    def scale(self, y):
        return self.apply("Mul", y, self.any_size())

    def shift(self, y):
        return self.apply(self.pick(["Add", "Sub"]), y, self.any_size())

    def branch(self, y):
        return self.apply(self.pick(["Add", "Sub"]), y, self.pick([self.scale, self.cancel])(self.x))

    def layer(self, y):
        order, weight = self.rng.permutation(4), np.eye(4)[:, :, None, None]
        return Value(self.net.Conv(y.name, weight[order]), y.exact[:, order], y.error[:, order])

    def relu(self, y):
        return Value(self.net.Relu(y.name), np.maximum(y.exact, 0), y.error)

    def grow(self, steps):
        y = self.x
        for _ in range(steps):
            y = self.pick([self.cancel, self.scale, self.shift] * 2 + [self.branch, self.layer, self.relu])(y)
        return y


@given(st.integers(0, 2**32), st.integers(2, 5), st.sampled_from([np.float32, np.float32, np.float16]), st.booleans())
@settings(max_examples=300)
def test_every_element_keeps_what_the_source_keeps(seed, steps, dtype, lowered):
    with np.errstate(all="ignore"):
        y = (arithmetic := Arithmetic(seed, dtype)).grow(steps)
    assume(arithmetic.in_range)
    options = {"target": "nnie", "allow_illegal": True} if lowered else {}
    result, _ = onnxrep.fuse(arithmetic.net.model(y.name), verify=False, **options)
    (actual,) = run(result, {"x": arithmetic.feed.astype(dtype)})
    allowed = arithmetic.tolerance * np.abs(y.exact) + y.error
    assert (np.abs(actual - y.exact) <= allowed).all()
