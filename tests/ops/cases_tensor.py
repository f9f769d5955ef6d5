"""Rows for the composites of ops/tensor."""

from functools import partial

import numpy as np
from scipy import special

from gradsmith import op
from tests.ops.cases_primitives import combined, odd, ties
from tests.ops.table import Case, among, between, indices, positive


def like_numpy(function, operands, numpy_function, **attrs):
    """A row for an op whose attributes have NumPy's names."""
    return Case(function, operands, attrs, expect=partial(numpy_function, **attrs))


def sliced(text, *slices, **attrs):
    bounds = {
        "begin": [each.start for each in slices],
        "end": [each.stop for each in slices],
        "strides": [each.step or 1 for each in slices],
    }
    attrs = {"axes": list(range(len(slices))), **bounds, **attrs}
    return Case(op.strided_slice, [text], attrs, expect=lambda x: x[slices])


def padded(function, text, widths, mode, numpy_mode):
    attrs = {"pad_width": widths, "pad_mode": mode}
    return Case(function, [text], attrs, expect=lambda x: np.pad(x, widths, numpy_mode))


def assigned(x, places, values):
    """One assignment at a time, since NumPy does not promise that the last repeat wins."""
    x, places = x.copy(), np.broadcast_arrays(*places)
    values = np.broadcast_to(values, x[tuple(places)].shape)
    for at in np.ndindex(places[0].shape):
        x[tuple(each[at] for each in places)] = values[at]
    return x


def averaged(x, places, updates):
    add = combined(np.add)
    return add(x, places, updates) / add(np.ones_like(x), places, 1)


def along(axis, scatter):
    def expect(x, chosen, updates):
        places = list(np.indices(chosen.shape))
        places[axis] = chosen
        return scatter(x, places, updates)

    return expect


def at_coordinates(scatter):
    return lambda x, where, updates: scatter(x, list(np.moveaxis(where, -1, 0)), updates)


def untaken(axis):
    def expect(dy, x, chosen):
        dx = np.zeros_like(x)
        np.add.at(dx, (*[slice(None)] * (axis % x.ndim), chosen), dy)
        return dx

    return expect


ELEMENTWISE = [
    Case(op.clip, ["f32[n, m]", "f32[m]", "f32[n, 1]"], expect=np.clip),
    Case(op.clip, ["f64[n]", None, "f64[]"], expect=np.clip),
    Case(op.clip, ["i32[n]"], {"min": -2, "max": 5}, expect=lambda x: x.clip(-2, 5)),
    Case(op.square, ["f32[n]"], expect=np.square),
    Case(op.rsqrt, [positive("f32[n]")], expect=lambda x: x**-0.5),
    Case(op.rsqrt, [positive("f16[n]")], expect=lambda x: x**-0.5),
    Case(op.sigmoid, ["f64[n]"], expect=special.expit),
    Case(op.sigmoid, [among("f32[n]", -1e4, -100, 0, 100, 1e4)], expect=special.expit),
    Case(op.sigmoid, ["bf16[n]"], expect=special.expit),
    Case(op.isfinite, [odd("f32[n]")], expect=np.isfinite),
    Case(op.grad.after, ["f32[n]", odd("f64[]")], expect=lambda x, _: x, wrt=(0,)),
]

STATISTICS = [
    like_numpy(op.mean, ["f32[n, m]"], np.mean),
    like_numpy(op.mean, ["f64[n, 3, m]"], np.mean, axis=(0, 2), keepdims=True),
    # The sum would overflow in float16.
    like_numpy(op.mean, [between("f16[n, m]", 3e4, 6e4)], np.mean, axis=0),
    like_numpy(op.variance, ["f32[m, n]"], np.var, axis=-1),
    like_numpy(op.variance, ["f64[n + 1, m]"], np.var, axis=0, correction=1),
    like_numpy(op.std, ["f32[n, m]"], np.std, axis=1, keepdims=True),
    like_numpy(op.std, ["bf16[n + 1]"], np.std, correction=1),
    like_numpy(op.logsumexp, ["f32[m, n]"], special.logsumexp, axis=1),
    like_numpy(op.logsumexp, [between("f64[n, m]", 800, 805)], special.logsumexp, keepdims=True),
    like_numpy(op.logsumexp, [between("bf16[n, m]", 40, 45)], special.logsumexp, axis=0),
    like_numpy(op.argmax, [ties("f32[m, n]")], np.argmax, axis=1),
    like_numpy(op.argmax, [odd("f64[n, 4]")], np.argmax, axis=-1, keepdims=True),
    like_numpy(op.argmax, ["bool[n, m]"], np.argmax, axis=0),
    like_numpy(op.argmin, ["i32[n, m]"], np.argmin, keepdims=True),
    like_numpy(op.argmin, [odd("f16[n, 3]")], np.argmin, axis=1),
    like_numpy(op.any, ["bool[n, 2]"], np.any, axis=1),
    like_numpy(op.any, ["i8[n, 0]"], np.any, axis=1),
    like_numpy(op.all, [odd("f32[3, n]")], np.all, axis=0, keepdims=True),
    like_numpy(op.cumsum, ["f32[n, m]"], np.cumsum, axis=-1),
    like_numpy(op.cumsum, ["bool[n, m]"], np.cumsum),
    like_numpy(op.cumsum, [between("u8[n]", 0, 256)], np.cumsum, dtype="int32"),
    Case(op.cumsum, ["bf16[n]"], expect=np.cumsum),
    Case(
        op.cumsum, ["f64[n, m]"], {"axis": 0, "exclusive": True}, expect=lambda x: x.cumsum(0) - x
    ),
]

SHAPES = [
    Case(op.flatten, ["f32[n, 2, m]"], expect=np.ravel),
    Case(op.squeeze, ["f32[1, n, 1]"], expect=lambda x: x[0, :, 0]),
    like_numpy(op.squeeze, ["u8[1, n, 1]"], np.squeeze, axis=-1),
    like_numpy(op.expand_dims, ["f32[n, m]"], np.expand_dims, axis=(-1, 1)),
    Case(
        op.collapse_sum_to,
        ["f32[2, n, m]"],
        {"shape": ("n", 1)},
        expect=lambda x: x.sum((0, 2))[:, None],
    ),
    Case(op.collapse_sum_like, ["f64[n, m]", "f64[m]"], expect=lambda x, _: x.sum(0)),
    like_numpy(op.stack, [["f32[n, m]"] * 3], np.stack, axis=-1),
    Case(op.tile, ["f32[n, m]"], {"repeats": (2, 1, 3)}, expect=lambda x: np.tile(x, (2, 1, 3))),
    Case(op.tile, ["i64[2, n]"], {"repeats": ("m",)}, expect=lambda x, *, m: np.tile(x, m)),
    like_numpy(op.repeat, ["f32[n, m]"], np.repeat, repeats=3, axis=0),
    Case(op.repeat, ["f64[n, 2]"], {"repeats": "m"}, expect=lambda x, *, m: x.repeat(m)),
    like_numpy(op.tril, ["f32[2, n, m]"], np.tril, k=-1),
    Case(op.triu, ["bool[m, n]"], {"k": "n - m"}, expect=lambda x, *, n, m: np.triu(x, n - m)),
    like_numpy(op.triu, ["f64[n, m]"], np.triu),
]

SLICES = [
    sliced("f32[n, m]", slice(1, None), slice(-3, 2**63 - 1)),
    sliced("f64[n, m]", slice(None, None, -2), slice(2, -1, 3)),
    sliced("i32[n, 9]", slice(20, -30, -3), slice(-2, 1, -1)),
    sliced("f32[n + 2]", slice(1, -1), assume_inbound=True),
    Case(
        op.strided_slice,
        ["f32[m, n]"],
        {"axes": [-1, 0], "begin": ["-m", 0], "end": [None, "n - 1"]},
        expect=lambda x, *, n, m: x[: n - 1, -m:],
    ),
    like_numpy(op.split, ["f32[m, 3 * n]"], np.split, indices_or_sections=3, axis=1),
    like_numpy(op.split, ["f64[n, 2]"], np.split, indices_or_sections=[2, 5, -1]),
    like_numpy(op.flip, ["f32[n, m]"], np.flip, axis=1),
    like_numpy(op.flip, ["i8[n, m]"], np.flip),
    Case(
        op.pad,
        ["f32[n + 1, m]"],
        {"pad_width": (-1, 2, "n", 1), "pad_value": -2.5},
        expect=lambda x, *, n: np.pad(x[1:], ((0, 2), (n, 1)), constant_values=-2.5),
    ),
    padded(op.pad, "bool[n]", [(2, 1)], "constant", "constant"),
    padded(op.pad, "f32[n, m]", [(2, 1), (0, 6)], "reflect", "reflect"),
    padded(op.pad, "f64[n, m]", [(0, 0), (3, 2)], "replicate", "edge"),
    padded(op.nn.pad, "f32[n, m]", [(9, 1), (1, 0)], "circular", "wrap"),
]

INDEXING = [
    Case(op.take, ["f32[n]", indices("i64[]", "n", wrap=True)], expect=np.take),
    like_numpy(op.take, ["f32[m, n]", indices("i32[k, 2]", "m", wrap=True)], np.take, axis=0),
    like_numpy(op.take, ["f64[2, n, 3]", indices("i64[m, 2]", "n")], np.take, axis=-2),
    like_numpy(op.take, ["bf16[2, 3]", indices("i64[n]", 3)], np.take, axis=1),
    *(
        Case(op.grad.take_backward, operands, {"axis": axis}, expect=untaken(axis))
        for axis, operands in [
            (1, ["f32[m, i]", "f32[m, n]", indices("i32[i]", "n")]),
            (-2, ["f64[2, i, 2, n]", "f64[2, m, n]", indices("i64[i, 2]", "m", wrap=True)]),
        ]
    ),
    Case(
        op.gather_elements,
        ["f32[n + 1, m]", indices("i64[n, 3]", "m", wrap=True)],
        {"axis": 1},
        expect=lambda x, i: np.take_along_axis(x[:-1], i, 1),
    ),
    *(
        Case(
            op.scatter_elements,
            [f"{dtype}[3, m]", indices("i32[n, m]", 3, wrap=True), f"{dtype}[n, m]"],
            {"reduction": name},
            expect=along(0, scatter),
        )
        for name, dtype, scatter in [
            ("update", "f32", assigned),
            ("add", "f16", combined(np.add)),
            ("mean", "f64", averaged),
            ("min", "f32", combined(np.minimum)),
        ]
    ),
    Case(
        op.gather_nd,
        ["f32[n, n, 2]", indices("i64[m, 2]", "n", wrap=True)],
        expect=lambda x, i: x[i[:, 0], i[:, 1]],
    ),
    Case(
        op.gather_nd,
        ["f64[n, m]", indices("i32[n, 3, 1]", "m")],
        {"batch_dims": 1},
        expect=lambda x, i: np.take_along_axis(x, i[..., 0], 1),
    ),
    Case(
        op.scatter_nd,
        ["f32[2, 2, m]", indices("i64[n, 2]", 2, wrap=True), "f32[n, m]"],
        expect=at_coordinates(assigned),
    ),
    Case(
        op.scatter_nd,
        ["i32[m]", indices("i64[n, 1]", "m"), "i32[n]"],
        {"reduction": "max"},
        expect=at_coordinates(combined(np.maximum)),
    ),
    Case(
        op.index_tensor,
        ["f32[n, m, 2]", [indices("i64[k, 1]", "n", wrap=True), indices("i32[3]", "m")]],
        expect=lambda x, i: x[tuple(i)],
    ),
    Case(op.index_put, ["f64[n, m]", [indices("i64[9]", "n")], "f64[9, 1]"], expect=assigned),
    Case(op.index_put, ["bool[m]", [indices("i64[n]", "m")], "bool[n]"], expect=assigned),
    Case(op.index_put, ["f32[n]", ["i64[0]"], "f32[0]"], expect=assigned),
    Case(
        op.index_put,
        ["f32[m, 3]", [indices("i64[n, 1]", "m"), indices("i64[2]", 3)], "f32[]"],
        {"accumulate": True},
        expect=combined(np.add),
    ),
    Case(
        op.one_hot,
        [indices("i32[n, 2]", "m")],
        {"on_value": 0.9, "off_value": -1, "depth": "m", "axis": 1},
        expect=lambda i, *, m: np.where(np.eye(m)[i], 0.9, -1).swapaxes(1, 2),
    ),
]

CREATION = [
    Case(op.zeros, [], {"shape": ("n", 2)}, expect=lambda *, n: np.zeros((n, 2))),
    Case(op.ones, [], {"shape": ("n",), "dtype": "bool"}, expect=lambda *, n: np.ones(n)),
    Case(op.zeros_like, ["f32[n, m]"], expect=np.zeros_like),
    like_numpy(op.ones_like, ["f32[n]"], np.ones_like, dtype="int8"),
    Case(
        op.full,
        ["f32[]"],
        call=lambda x: op.full(("n", 3), x),
        expect=lambda x, *, n: np.full((n, 3), x),
    ),
    like_numpy(op.full_like, ["f32[n]"], np.full_like, fill_value=0.25),
    like_numpy(op.full_like, ["i32[n]"], np.full_like, fill_value=0.1, dtype="float64"),
    Case(op.arange, [], {"start": "n"}, expect=lambda *, n: np.arange(n)),
    Case(
        op.arange,
        [],
        {"start": "n", "end": 4, "step": -3, "dtype": "float32"},
        expect=lambda *, n: np.arange(n, 4, -3),
    ),
    Case(
        op.arange, [], {"start": 0.5, "end": 2, "step": 0.2}, expect=lambda: np.arange(0.5, 2, 0.2)
    ),
    Case(op.shape_of, ["f32[n, 3, m]"], expect=lambda x: np.array(x.shape)),
]

PRODUCTS = [
    *(
        Case(op.matmul, types, expect=np.matmul)
        for types in [
            ["f32[m, k]", "f32[k, n]"],
            ["f32[2, 1, m, k]", "f32[3, k, n]"],
            ["f64[n, 1, 2, 1]", "f64[1, 1, 1, m]"],
            ["f32[n]", "f32[2, n, m]"],
            ["f64[2, m, n]", "f64[n]"],
            ["f32[n]", "f32[n]"],
            ["bf16[m, n]", "bf16[n, 3]"],
        ]
    ),
    Case(
        op.matmul,
        [between("i8[m, n]", -128, 128), between("i8[n, 2]", -128, 128)],
        {"out_dtype": "int32"},
        expect=lambda a, b: a.astype(int) @ b,
    ),
    Case(
        op.matmul,
        ["f16[m, n]", "f16[n, 2]"],
        {"out_dtype": "float32"},
        expect=np.matmul,
        tolerance=1e-5,
        wrt=(),
    ),
    Case(op.linear, ["f32[2, m, k]", "f32[n, k]", "f32[n]"], expect=lambda x, w, b: x @ w.T + b),
    Case(op.linear, ["f16[m, 5]", "f16[n, 5]", "f16[n]"], expect=lambda x, w, b: x @ w.T + b),
    Case(op.linear, ["f64[m, n]", "f64[n]"], expect=np.matmul),
    *(
        Case(op.einsum, [types], {"subscripts": text}, expect=lambda xs, s=text: np.einsum(s, *xs))
        for text, types in [
            ("ij, jk, kl -> li", ["f32[n, m]", "f32[m, 3]", "f32[3, 2]"]),
            ("...ij,...jk", ["f32[2, 1, n, m]", "f32[3, m, 2]"]),
            ("iij,kl->jl", ["f64[n, n, m]", "f64[3, 2]"]),
            ("ii", ["f32[n, n]"]),
            ("bA,bA->A", ["f32[1, n]", "f32[m, n]"]),
        ]
    ),
]

CASES = [*ELEMENTWISE, *STATISTICS, *SHAPES, *SLICES, *INDEXING, *CREATION, *PRODUCTS]
