"""Rows for the primitives."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from gradsmith import op
from tests.ops.table import Case, Operand, among, between, indices, positive

SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -2.5, 0.5)


def ties(text):
    return among(text, -1, 0, 2)


def odd(text):
    return among(text, *SPECIAL)


def nonzero(text):
    return among(text, -4, -3, -1, 1, 2, 5)


def same(x):
    return x


def combined(ufunc):
    def expect(x, places, updates):
        x = x.copy()
        ufunc.at(x, tuple(places), updates)
        return x

    return expect


def placed(x):
    result = np.full((len(x) + 2, 6), 1.5)
    result[1:-1, 5::-2] = x
    return result


def folded(stride, gap):
    def expect(x):
        count, _, size = x.shape
        result = np.zeros(((count - 1) * stride + (size - 1) * gap + 1, x.shape[1]))
        for window, tap in np.ndindex(count, size):
            result[window * stride + tap * gap] += x[window, :, tap]
        return result

    return expect


def split_mix(x):
    """The output function of SplitMix64, in Python's integers."""
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def murmur(x):
    """The finalizer of MurmurHash3."""
    x %= 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def folded_in(key, data):
    mixed = [split_mix(split_mix(int(key) + 0x9E3779B97F4A7C15) + each) for each in data.tolist()]
    return np.array(mixed, np.uint64).view(np.int64)


def uniform(key, counters):
    key = int(key)
    bits = [murmur(murmur(key ^ each) + (key >> 32 ^ each >> 32)) for each in counters.tolist()]
    return (np.array(bits) >> 8) / 2**24


def wide(text):
    return Operand(text, lambda rng, shape, size: rng.integers(-(2**63), 2**63, shape))


ARITHMETIC = [
    Case(op.add, ["f32[n, 1]", "f32[m]"], expect=np.add),
    Case(op.add, ["bf16[n, 3]", "bf16[3]"], expect=np.add),
    Case(op.add, [between("u8[n]", 0, 256), between("u8[n]", 0, 256)], expect=np.add),
    Case(op.subtract, ["f64[]", "f64[n, m]"], expect=np.subtract),
    Case(op.subtract, ["i64[n]", "i64[n]"], expect=np.subtract),
    Case(op.multiply, ["f32[n, 1, 3]", "f32[m, 1]"], expect=np.multiply),
    Case(op.multiply, ["f16[n]", "f16[n]"], expect=np.multiply),
    Case(op.multiply, [between("i8[n]", -128, 128), "i8[n]"], expect=np.multiply),
    Case(op.divide, ["f32[n, m]", positive("f32[m]")], expect=np.divide),
    Case(op.divide, ["i32[n]", "i32[n]"], expect=lambda a, b: np.where(b, np.trunc(a / b), 0)),
    Case(op.floor_divide, [between("f32[n]", -9, 9), nonzero("f32[n]")], expect=np.floor_divide),
    Case(op.floor_divide, ["i64[n]", "i64[n]"], expect=np.floor_divide),
    Case(op.floor_divide, [between("u8[n]", 0, 256), "u8[n]"], expect=np.floor_divide),
    Case(op.mod, [between("f64[n]", -9, 9), nonzero("f64[n]")], expect=np.mod),
    Case(op.mod, ["i32[n]", "i32[n]"], expect=np.mod),
    Case(op.power, [positive("f32[n, 3]"), "f32[3]"], expect=np.power),
    Case(op.power, ["f64[n]", among("f64[n]", 0, 1, 2, 3)], expect=np.power, wrt=(0,)),
    Case(op.power, ["i64[n]", among("i64[n]", 0, 1, 2, 7)], expect=np.power),
    Case(op.maximum, ["f32[n, m]", "f32[m]"], expect=np.maximum),
    Case(op.maximum, [ties("f64[n]"), ties("f64[n]")], expect=np.maximum),
    Case(op.maximum, [odd("f32[n]"), odd("f32[n]")], expect=np.maximum, wrt=()),
    Case(op.minimum, [ties("f32[n]"), ties("f32[n]")], expect=np.minimum),
    Case(op.minimum, [odd("f64[n]"), odd("f64[n]")], expect=np.minimum, wrt=()),
    Case(op.minimum, [between("u8[n]", 0, 256), between("u8[n]", 0, 256)], expect=np.minimum),
    Case(op.negative, ["f32[n]"], expect=np.negative),
    Case(op.abs, [ties("f32[n]")], expect=np.abs),
    Case(op.abs, ["i8[n]"], expect=np.abs),
    Case(op.sign, ["f32[n]"], expect=np.sign),
    Case(op.sign, [odd("f64[n]")], expect=np.sign, wrt=()),
    Case(op.floor, ["f32[n]"], expect=np.floor),
    Case(op.ceil, [odd("f64[n]")], expect=np.ceil, wrt=()),
    Case(op.round, [odd("f32[n]")], expect=np.rint, wrt=()),
    Case(op.where, ["bool[n, 1]", "f32[m]", "f32[n, m]"], expect=np.where),
    Case(op.where, ["bool[n]", "bool[n]", "bool[]"], expect=np.where),
    Case(op.astype, ["f32[n]"], {"dtype": "float64"}, expect=same),
    Case(op.astype, ["f32[n]"], {"dtype": "bfloat16"}, expect=same),
    Case(op.astype, ["f16[n]"], {"dtype": "float32"}, expect=same),
    Case(op.astype, [between("f32[n]", -99, 99)], {"dtype": "int32"}, expect=np.trunc),
    Case(op.astype, [odd("f32[n]")], {"dtype": "bool"}, expect=lambda x: x != 0),
    Case(op.astype, [between("u8[n]", 0, 256)], {"dtype": "float32"}, expect=same),
    Case(op.astype, ["i8[n]"], {"dtype": "int64"}, expect=same),
    Case(op.astype, ["bool[n]"], {"dtype": "float16"}, expect=lambda x: x * 1.0),
    Case(
        op.astype,
        [among("f64[n]", *SPECIAL, 300, -300)],
        {"dtype": "int8"},
        expect=lambda x: (np.trunc(np.where(np.isfinite(x), x, 0)) % 256 + 128) % 256 - 128,
    ),
]

PREDICATES = [
    Case(op.equal, [odd("f32[n, 1]"), odd("f32[m]")], expect=np.equal),
    Case(op.not_equal, [odd("bf16[n]"), odd("bf16[n]")], expect=np.not_equal),
    Case(op.less, [between("u8[n]", 0, 256), between("u8[n]", 0, 256)], expect=np.less),
    Case(op.less_equal, [odd("f64[n]"), odd("f64[n]")], expect=np.less_equal),
    Case(op.greater, ["bool[n]", "bool[n]"], expect=np.greater),
    Case(op.greater_equal, ["i64[n]", "i64[]"], expect=np.greater_equal),
    Case(op.logical_and, ["bool[n, 1]", "bool[m]"], expect=np.logical_and),
    Case(op.logical_or, ["bool[n]", "bool[n]"], expect=np.logical_or),
    Case(op.logical_xor, ["bool[n]", "bool[n]"], expect=np.logical_xor),
    Case(op.logical_not, ["bool[n]"], expect=np.logical_not),
    Case(op.isnan, [odd("f16[n]")], expect=np.isnan),
    Case(op.isinf, [odd("f32[n]")], expect=np.isinf),
]

FUNCTIONS = [
    Case(function, [draw(f"{dtype}[n]")], expect=expect)
    for function, draw, expect in [
        (op.sqrt, positive, np.sqrt),
        (op.exp, Operand, np.exp),
        (op.expm1, Operand, np.expm1),
        (op.log, positive, np.log),
        (op.log1p, positive, np.log1p),
        (op.sin, Operand, np.sin),
        (op.cos, Operand, np.cos),
        (op.tanh, Operand, np.tanh),
        (op.erf, Operand, special.erf),
    ]
    for dtype in ("f32", "f64")
] + [Case(op.exp, ["bf16[n]"], expect=np.exp), Case(op.tanh, ["f16[n]"], expect=np.tanh)]

REDUCTIONS = [
    Case(op.sum, ["f32[n, m]"], expect=np.sum),
    Case(op.sum, ["f64[n, 3, m]"], {"axis": (0, -1)}, expect=lambda x: x.sum((0, 2))),
    Case(op.sum, ["bf16[n, m]"], {"axis": 0, "keepdims": True}, expect=lambda x: x.sum(0)[None]),
    Case(op.sum, ["i32[n, m]"], {"axis": 1}, expect=lambda x: x.sum(1)),
    Case(op.sum, ["f32[n, 0]"], {"axis": 1}, expect=lambda x: x.sum(1)),
    Case(op.prod, [between("f32[m, n]", 0.7, 1.3)], {"axis": 1}, expect=lambda x: x.prod(1)),
    Case(op.prod, [ties("f64[n, 3]")], {"axis": 1}, expect=lambda x: x.prod(1)),
    Case(op.max, ["f32[n, m]"], {"axis": 1}, expect=lambda x: x.max(1)),
    Case(op.max, [odd("f32[n, 3]")], {"axis": 1}, expect=lambda x: x.max(1), wrt=()),
    Case(op.max, ["bool[n, 2]"], {"axis": 1}, expect=lambda x: x.max(1)),
    Case(op.min, ["f64[n, m]"], {"axis": 0, "keepdims": True}, expect=lambda x: x.min(0)[None]),
    Case(op.min, [between("u8[n, m]", 100, 256)], expect=np.min),
    Case(op.running_sum, ["f32[n, m]"], {"axis": 0}, expect=lambda x: x.cumsum(0)),
    Case(
        op.running_sum,
        ["i64[n, m]"],
        {"axis": 1, "reverse": True},
        expect=lambda x: x[:, ::-1].cumsum(1)[:, ::-1],
    ),
]

CONTRACTIONS = [
    Case(op.contract, types, {"subscripts": text}, expect=lambda a, b, s=text: np.einsum(s, a, b))
    for text, types in [
        ("mk,kn->mn", ["f32[m, k]", "f32[k, n]"]),
        ("bkm,nbk->nmb", ["f64[3, k, m]", "f64[n, 3, k]"]),
        ("m,n->mn", ["f32[m]", "f32[n]"]),
        ("mk,nk->mn", ["i32[m, 3]", "i32[n, 3]"]),
        ("mk,kn->mn", ["f32[m, 0]", "f32[0, n]"]),
    ]
]

VIEWS = [
    # A 3-cycle is not its own inverse, so it catches a backwards permutation.
    Case(
        op.permute_dims,
        ["f32[n, 3, m]"],
        {"axes": (1, 2, 0)},
        expect=lambda x: x.transpose(1, 2, 0),
    ),
    Case(op.permute_dims, ["i8[n, m]"], expect=np.transpose),
    Case(op.reshape, ["f32[n, 6, m]"], {"shape": (2, -1, 3)}, expect=lambda x: x.reshape(2, -1, 3)),
    Case(op.reshape, ["f16[n, m]"], {"shape": ("m", "n")}, expect=lambda x: x.reshape(x.T.shape)),
    Case(
        op.broadcast_to,
        ["f32[n, 1]"],
        {"shape": (2, "n", "m")},
        expect=lambda x, *, n, m: np.broadcast_to(x, (2, n, m)),
    ),
    Case(op.iota, [], {"size": "2 * n + 1"}, expect=lambda *, n: np.arange(2 * n + 1)),
    Case(op.dim_value, [], {"dim": "n * m // 2"}, expect=lambda *, n, m: n * m // 2),
    Case(op.dim_value, [], {"dim": "n", "dtype": "float32"}, expect=lambda *, n: n),
    Case(
        op.slice,
        ["f32[n + 2, 6]"],
        {"starts": (1, 5), "shape": ("n", 3), "steps": (1, -2)},
        expect=lambda x: x[1:-1, ::-2],
    ),
    Case(
        op.unslice,
        ["f32[n, 3]"],
        {"starts": (1, 5), "shape": ("n + 2", 6), "steps": (1, -2), "value": 1.5},
        expect=placed,
    ),
    Case(op.concat, [["f32[n, m]", "f32[n, 0]", "f32[n, 2]"]], {"axis": 1}, expect=np.hstack),
    Case(op.concat, [["bool[n]", "bool[m]", "bool[n]"]], expect=np.concatenate),
    Case(
        op.windows,
        ["f32[n + 4, m]"],
        {"axes": (0,), "sizes": (3,), "strides": (2,), "dilations": (2,)},
        expect=lambda x: sliding_window_view(x, 5, 0)[::2, :, ::2],
    ),
    Case(
        op.fold,
        ["f32[n, m, 3]"],
        {"axes": (0,), "lengths": ("2 * n + 1",), "strides": (2,), "dilations": (1,)},
        expect=folded(2, 1),
    ),
    Case(
        op.fold,
        ["f64[n, 2, 2]"],
        {"axes": (0,), "lengths": ("n + 3",), "strides": (1,), "dilations": (3,)},
        expect=folded(1, 3),
    ),
]

INDEXED = [
    Case(op.gather, ["f32[n, m]", [indices("i32[k, 2]", "n")]], expect=lambda x, i: x[i[0]]),
    Case(
        op.gather,
        ["f64[n, m]", [wide("i64[k, 1]"), "i64[3]"]],
        expect=lambda x, i: x[i[0].clip(0, len(x) - 1), i[1].clip(0, x.shape[1] - 1)],
    ),
    Case(op.scatter, ["f32[m, n]", [indices("i64[k]", "m")], "f32[k, n]"], expect=combined(np.add)),
    *(
        Case(
            op.scatter,
            [f"{dtype}[3, 2]", [indices("i32[n]", 3), indices("i64[n]", 2)], f"{dtype}[n]"],
            {"reduction": name},
            expect=combined(ufunc),
        )
        for name, ufunc, dtype in [("max", np.maximum, "f32"), ("min", np.minimum, "i32")]
    ),
]

MARKERS = [
    Case(op.stop_gradient, ["f32[n]"], expect=same, surrogate=np.zeros_like),
    Case(op.grad.start_checkpoint, ["f32[n]"], expect=same),
    Case(op.grad.end_checkpoint, ["f32[n]"], expect=same),
    Case(op.grad.recompute, ["f32[n]"], {"tag": 2}, expect=same),
    Case(op.require, ["f32[n]"], {"margin": "n - 1", "message": 'it\'s "empty"'}, expect=same),
    Case(op.check_index, [indices("u8[n]", "m")], {"size": "m"}, expect=same),
    Case(
        op.check_index,
        [indices("i32[n]", "m", wrap=True)],
        {"size": "m", "wrap": True},
        expect=lambda i, *, m: i % m,
    ),
    Case(op.check_finite, ["f32[n, 2]"], expect=same),
    Case(op.random.fold_in, [wide("i64[]"), wide("i64[n]")], expect=folded_in),
    Case(op.random.uniform, [wide("i64[]"), wide("i64[n]")], expect=uniform),
]

CASES = [
    *ARITHMETIC, *PREDICATES, *FUNCTIONS, *REDUCTIONS, *CONTRACTIONS, *VIEWS, *INDEXED, *MARKERS,
]  # fmt: skip
