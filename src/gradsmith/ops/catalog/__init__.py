"""The built-in ops under their registered names: what type checkers and editors see as `op`."""

# ruff: noqa: I001
# fmt: off
from gradsmith.ops.catalog import grad, image, nn, random
from gradsmith.ops.call_tir import call_tir, run_loops
from gradsmith.ops.collectives import all_gather, all_reduce, reduce_scatter, shard
from gradsmith.ops.control import cond, scan, while_loop
from gradsmith.ops.primitives.arithmetic import (
    absolute as abs, add, astype, ceil, divide, equal, floor, floor_divide, greater, greater_equal,
    isinf, isnan, less, less_equal, logical_and, logical_not, logical_or, logical_xor, maximum,
    minimum, mod, multiply, negative, not_equal, round_to_even as round, sign, subtract, where,
)
from gradsmith.ops.primitives.bits import (
    bitwise_and, bitwise_not, bitwise_or, bitwise_xor, left_shift, right_shift,
)
from gradsmith.ops.primitives.contraction import contract
from gradsmith.ops.primitives.functions import (
    cos, erf, exp, expm1, log, log1p, power, sin, sqrt, tanh,
)
from gradsmith.ops.primitives.indexed import gather, scatter
from gradsmith.ops.primitives.markers import check_finite, check_index, require, stop_gradient
from gradsmith.ops.primitives.quantized import dequantize
from gradsmith.ops.primitives.reductions import (
    reduce_max as max, reduce_min as min, reduce_prod as prod, running_sum, reduce_sum as sum,
)
from gradsmith.ops.primitives.slices import concat, fold, slice_ as slice, unslice, windows
from gradsmith.ops.primitives.views import broadcast_to, dim_value, iota, permute_dims, reshape
from gradsmith.ops.tensor.creation import (
    arange, full, full_like, ones, ones_like, shape_of, zeros, zeros_like,
)
from gradsmith.ops.tensor.cumulative import cumprod, logcumsumexp
from gradsmith.ops.tensor.elementwise import clip, isfinite, rsqrt, sigmoid, square
from gradsmith.ops.tensor.grouped import grouped_matmul
from gradsmith.ops.tensor.indexing import (
    gather_elements, gather_nd, index_put, index_tensor, one_hot, scatter_elements, scatter_nd,
    take,
)
from gradsmith.ops.tensor.linalg import cholesky, det, slogdet, solve, solve_triangular
from gradsmith.ops.tensor.products import einsum, linear, matmul
from gradsmith.ops.tensor.selection import (
    bounded_range, flatnonzero, masked_scatter, masked_select, nonzero,
)
from gradsmith.ops.tensor.shapes import (
    collapse_sum_like, collapse_sum_to, expand_dims, flatten, repeat, squeeze, stack, tile, tril,
    triu,
)
from gradsmith.ops.tensor.slicing import flip, pad, split, strided_slice
from gradsmith.ops.tensor.sorting import argsort, sort, topk
from gradsmith.ops.tensor.special import atan2, digamma, lgamma, polygamma
from gradsmith.ops.tensor.spectra import fft, irfft, rfft, stft
from gradsmith.ops.tensor.statistics import (
    reduce_all as all, reduce_any as any, argmax, argmin, cumsum, logsumexp, mean, std, variance,
)

__all__ = [
    "abs", "add", "all", "all_gather", "all_reduce", "any", "arange", "argmax", "argmin", "argsort",
    "astype", "atan2", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "bounded_range",
    "broadcast_to", "call_tir", "ceil", "check_finite", "check_index", "cholesky", "clip",
    "collapse_sum_like", "collapse_sum_to", "concat", "cond", "contract", "cos", "cumprod",
    "cumsum", "dequantize", "det", "digamma", "dim_value", "divide", "einsum", "equal", "erf",
    "exp", "expand_dims", "expm1", "fft", "flatnonzero", "flatten", "flip", "floor", "floor_divide",
    "fold", "full", "full_like", "gather", "gather_elements", "gather_nd", "grad", "greater",
    "greater_equal", "grouped_matmul", "image", "index_put", "index_tensor", "iota", "irfft",
    "isfinite", "isinf", "isnan", "left_shift", "less", "less_equal", "lgamma", "linear", "log",
    "log1p", "logcumsumexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp",
    "masked_scatter", "masked_select", "matmul", "max", "maximum", "mean", "min", "minimum", "mod",
    "multiply", "negative", "nn", "nonzero", "not_equal", "one_hot", "ones", "ones_like", "pad",
    "permute_dims", "polygamma", "power", "prod", "random", "reduce_scatter", "repeat", "require",
    "reshape", "rfft", "right_shift", "round", "rsqrt", "run_loops", "running_sum", "scan",
    "scatter", "scatter_elements", "scatter_nd", "shape_of", "shard", "sigmoid", "sign", "sin",
    "slice", "slogdet", "solve", "solve_triangular", "sort", "split", "sqrt", "square", "squeeze",
    "stack", "std", "stft", "stop_gradient", "strided_slice", "subtract", "sum", "take", "tanh",
    "tile", "topk", "tril", "triu", "unslice", "variance", "where", "while_loop", "windows",
    "zeros", "zeros_like",
]
