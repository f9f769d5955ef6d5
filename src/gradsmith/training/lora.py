"""Low-rank adaptation (Hu et al., 2021): frozen weights with a small trainable correction."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from gradsmith.ir import Array, Call, Expr, Function, IRModule, TensorType, Var, Weight
from gradsmith.ir.dims import provably_equal
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ir.graph import flatten, postorder, rewrite, unflatten
from gradsmith.ir.subgraph import bodies_of
from gradsmith.names import matching, suggestion
from gradsmith.ops import op
from gradsmith.ops.attributes import integer
from gradsmith.ops.composite import Composite, body_of
from gradsmith.ops.definition import op_of
from gradsmith.ops.nn.modes import mode_rule_of
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.strided import VIEWS
from gradsmith.training.quantize.weights import CODES, SCALES, quantized_in, whole_names

SUFFIXES = (".lora_A", ".lora_B")
_ALPHA = "lora_alpha"


def alpha_of(mod: IRModule) -> float | None:
    """The alpha of the module's adapters, if it has any."""
    alpha = mod.attrs.get(_ALPHA)
    return float(alpha) if isinstance(alpha, numbers.Real) else None


def without_adapters(params: Mapping[str, Array], alpha: float | None) -> dict[str, Array]:
    """`params`, with the adapters that a module of this `alpha` has merged in."""
    ranks = [value.shape[1] for name, value in params.items() if name.endswith(SUFFIXES[0])]
    if alpha is None or not ranks:
        return dict(params)
    return LoRA("*", ranks[0], alpha).merge(params)


class LoRA:
    """The pass that freezes a backbone and gives the weights matching `patterns` adapters.

    A weight `W` then acts as `W + alpha / rank * A @ B`, where `A` has a row for each row of `W`.
    The factors are new parameters named `<weight>.lora_A` and `<weight>.lora_B`. The one that meets
    the layer's input starts at random and the other at zero, so the model starts unchanged. A
    pattern names weights, or layers that have a `.weight`. `alpha` is by default `rank`.
    """

    def __init__(
        self,
        patterns: str | Iterable[str],
        rank: int = 8,
        alpha: float | None = None,
        seed: int = 0,
    ) -> None:
        several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        self._patterns: tuple[Any, ...] = tuple(patterns) if several else (patterns,)
        self._rank, self._seed = integer(rank), integer(seed)
        alpha = rank if alpha is None else alpha
        if not self._patterns:
            raise InvalidValueError("LoRA needs at least one pattern")
        if self._rank < 1 or self._seed < 0:
            raise InvalidValueError(
                f"rank must be 1 or more and seed 0 or more, not {rank}, {seed}"
            )
        if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
            raise InvalidValueError(f"alpha must be a positive number, not {alpha!r}")
        self._alpha: float = float(alpha)
        self._scale: float = self._alpha / self._rank

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule) or not {"param_num", "state_num"} <= mod.attrs.keys():
            raise InvalidTypeError("LoRA takes a module with a backbone, param_num and state_num")
        if "input_num" in mod.attrs:
            raise InvalidValueError("LoRA comes before SetupTrainer")
        variables, result = mod.graph("backbone")
        end = len(variables) - mod.attrs["state_num"]
        params = variables[end - mod.attrs["param_num"] : end]
        if any(var.name_hint.endswith(SUFFIXES) for var in params):
            raise InvalidValueError("the module has adapters already", hint="merge them first")

        values, aliases = _weights_of(mod, params, result)
        chosen = self._chosen(mod, aliases)
        factors = {var: self._factors(var) for var in chosen}
        adapter = _Adapter(factors, values, self._scale)
        result = adapter.adapted(result)

        weights = {
            name: weight if weight.role == "state" else replace(weight, role="frozen")
            for name, weight in mod.weights.items()
        }
        rng = np.random.RandomState(np.random.PCG64(self._seed))
        for var, pair in factors.items():
            for side, (factor, suffix) in enumerate(zip(pair, SUFFIXES, strict=True)):
                shape = [int(size) for size in factor.shape]
                start = np.zeros(shape, factor.dtype)
                if factor is adapter.input_side(var):
                    start += rng.uniform(-1, 1, shape) / math.sqrt(max(shape[side], 1))
                others = tuple(alias + suffix for alias in aliases[var])
                weights[factor.name_hint] = Weight(start, "parameter", others)

        added = [factor for pair in factors.values() for factor in pair]
        arguments = [*variables[:end], *added, *variables[end:]]
        backbone = Function(arguments, result, attrs=mod["backbone"].attrs, name="backbone")
        attrs = {**mod.attrs, "param_num": len(params) + len(added), _ALPHA: self._alpha}
        if unset := tuple(var.name_hint for var in params if var.name_hint not in weights):
            attrs["frozen"] = unset  # these have no Weight to hold their role
        return IRModule({**mod.functions, "backbone": backbone}, attrs, weights)

    def merge(self, params: Mapping[str, Array]) -> dict[str, Array]:
        """`trainer.export_params()` with each adapter added into its weight, and then left out."""
        if not isinstance(params, Mapping):
            raise InvalidTypeError(
                f"merge takes a dict of parameters, not a {type(params).__name__}"
            )
        merged = {name: value for name, value in params.items() if not name.endswith(SUFFIXES)}
        adapted = dict.fromkeys(name.rpartition(".")[0] for name in params if name not in merged)
        if not adapted:
            raise InvalidValueError("there are no adapters among the parameters")
        tied: dict[tuple[int, ...], Array] = {}
        for name in adapted:
            names = [name, *(name + suffix for suffix in SUFFIXES)]
            if absent := [each for each in names if each not in params]:
                raise InvalidValueError(f"cannot merge {name} without {absent[0]}")
            key = tuple(id(params[each]) for each in names)
            if key not in tied:
                tied[key] = self._merged(name, *(np.asarray(params[each]) for each in names))
            merged[name] = tied[key]
        return merged

    def _merged(self, name: str, weight: Array, a: Array, b: Array) -> Array:
        wanted = (len(weight), self._rank), (self._rank, math.prod(weight.shape[1:]))
        if (a.shape, b.shape) != wanted:
            raise InvalidValueError(
                f"the adapter of {name} must have the shapes {wanted}, not {(a.shape, b.shape)}"
            )
        total: Array = weight.astype(a.dtype) + (a @ b * self._scale).reshape(weight.shape)
        return total.astype(weight.dtype, copy=False)

    def _chosen(self, mod: IRModule, weights: Mapping[Var, tuple[str, ...]]) -> list[Var]:
        """The matrices and kernels that the patterns match, by their own names or their others."""
        matrices = {var.name_hint: var for var in weights if var.ndim > 1 and is_float(var.dtype)}
        aliases = {name: weights[var] for name, var in matrices.items()}
        names: set[str] = set()
        for pattern in self._patterns:
            found = [*matching(pattern, aliases), *matching(f"{pattern}.weight", aliases)]
            if not found:
                raise InvalidValueError(
                    f"{pattern!r} matches no weight of two or more axes",
                    hint=suggestion(pattern, matrices),
                )
            names.update(found)
        for view, base, *_ in mod.attrs.get(VIEWS, ()):
            if names & {view, base}:
                raise UnsupportedError(
                    f"{view} shares memory with {base}, so no adapter can be merged into just one",
                    hint='to keep them apart, use module.with_attr("views", ())',
                )
        return [var for name, var in matrices.items() if name in names]

    def _factors(self, weight: Var) -> tuple[Var, Var]:
        rows, columns = weight.shape[0], math.prod(map(int, weight.shape[1:]))
        dtype, name = compute_dtype(weight.dtype), weight.name_hint
        return (
            Var(name + SUFFIXES[0], TensorType((rows, self._rank), dtype)),
            Var(name + SUFFIXES[1], TensorType((self._rank, columns), dtype)),
        )


def _weights_of(
    mod: IRModule, params: Iterable[Var], result: Expr
) -> tuple[dict[Var, Sequence[Expr]], dict[Var, tuple[str, ...]]]:
    """The nodes that give each weight, and its other names. A quantized one gets a variable."""
    quantized = quantized_in([result])
    by_codes = {name + CODES: each for name, each in quantized.items()}
    scales = {name + SCALES for name in quantized}
    values: dict[Var, Sequence[Expr]] = {}
    aliases: dict[Var, tuple[str, ...]] = {}
    for var in (each for each in params if each.name_hint not in scales):
        others = mod.weights[var.name_hint].aliases if var.name_hint in mod.weights else ()
        if (found := by_codes.get(var.name_hint)) is None:
            values[var], aliases[var] = [var], others
        else:
            whole = Var(found.name, found.type)
            values[whole], aliases[whole] = found.calls, whole_names(others)
    return values, aliases


class _Correction(NamedTuple):
    """`left @ right` is what a view of `weight` lacks, with the view's later axes flattened."""

    weight: Var
    left: Expr
    right: Expr

    def transposed(self) -> "_Correction":
        return _Correction(self.weight, op.permute_dims(self.right), op.permute_dims(self.left))


class _Adapter:
    """Carries corrections through views of the weights, and applies them where those are used."""

    def __init__(
        self,
        factors: Mapping[Var, tuple[Var, Var]],
        values: Mapping[Var, Sequence[Expr]],
        scale: float,
    ) -> None:
        self._factors, self._scale = factors, scale
        self._pending: dict[Expr, _Correction] = {
            node: _Correction(var, *pair) for var, pair in factors.items() for node in values[var]
        }
        self._first: dict[Var, Expr] = {}

    def adapted(self, result: Expr) -> Expr:
        result = rewrite(result, self._visit)
        return unflatten(result.type, (self._summed(y, "a result") for y in flatten(result)))

    def input_side(self, weight: Var) -> Var:
        """The factor of `weight` that is applied first."""
        a, b = self._factors[weight]
        return b if b in postorder([self._first.get(weight, a)]) else a

    def _visit(self, node: Expr) -> Expr | None:
        corrected = sum(arg in self._pending for arg in node.args)
        if not corrected or not isinstance(node, Call):
            return None
        if len(node.args) == 1:
            if (correction := self._viewed(node)) is not None:
                self._pending[node] = correction
                return None
            is_its_body = op_of(node).gradient_rule is None and mode_rule_of(node) is None
            if isinstance(node.op, Composite) and is_its_body:  # split, perhaps
                return rewrite(body_of(node), self._visit, replace={node.args[0]: node.args[0]})
        if corrected == 1 and (extra := self._product(node)) is not None:
            return node + as_dtype_of(extra, node.dtype)
        if bodies_of(node):  # one sum serves all the steps of a loop
            return node.with_args([self._summed(arg, None) for arg in node.args])
        return node.with_args([self._summed(arg, node.op.name) for arg in node.args])

    def _viewed(self, view: Call) -> _Correction | None:
        (source,), attrs = view.args, view.attrs
        weight, left, right = correction = self._pending[source]
        if view.op is op.stop_gradient:
            return _Correction(weight, op.stop_gradient(left), op.stop_gradient(right))
        if view.op is op.astype and is_float(view.dtype):
            return correction
        if view.op is op.require or (view.op is op.reshape and view.type == source.type):
            return correction
        if view.op is op.permute_dims and source.ndim == 2:
            return correction.transposed() if attrs.axes == (1, 0) else correction
        if view.op is op.slice and source.ndim == 2:
            (top, side), (rows, columns), (down, across) = attrs.starts, attrs.shape, attrs.steps
            rank = left.shape[1]
            left = op.slice(left, (top, 0), (rows, rank), (down, 1))
            right = op.slice(right, (0, side), (rank, columns), (1, across))
            return _Correction(weight, left, right)
        return None

    def _product(self, call: Call) -> Expr | None:
        """What the correction adds to `call`, through the narrow middle, if it is a product."""
        place = next(index for index, arg in enumerate(call.args) if arg in self._pending)
        matrix, correction = call.args[place], self._pending[call.args[place]]
        if call.op in (op.nn.conv1d, op.nn.conv2d) and place == 1:
            return self._convolved(call, correction) if call.attrs.kernel_layout[0] == "O" else None
        if matrix.ndim != 2:
            return None
        if call.op is op.linear and place == 1:
            first, second = self._in_order(correction.transposed())
        elif call.op is op.matmul and place == 1:
            first, second = self._in_order(correction)
        elif call.op is op.matmul:
            first, second = map(op.permute_dims, self._in_order(correction.transposed()))
            product: Expr = second @ (first @ as_dtype_of(call.args[1], first.dtype))
            return product
        elif place == 0 and (
            call.op is op.nn.embedding or (call.op is op.take and not call.attrs.axis)
        ):
            first, second = self._in_order(correction)
            return call.with_args([first, call.args[1]]) @ second
        else:
            return None
        return as_dtype_of(call.args[0], first.dtype) @ first @ second

    def _in_order(self, correction: _Correction) -> tuple[Expr, Expr]:
        """The two factors, the second one scaled. The first is noted as meeting an input."""
        self._first.setdefault(correction.weight, correction.left)
        return correction.left, correction.right * self._scale

    def _convolved(self, call: Call, correction: _Correction) -> Expr:
        """`rank` filters for each group, and then a pointwise convolution to mix them."""
        first, second = map(op.permute_dims, self._in_order(correction.transposed()))
        (data, kernel), attrs = call.args, call.attrs
        filters = op.reshape(op.tile(first, (attrs.groups, 1)), (-1, *kernel.shape[1:]))
        middle = {**attrs, "out_layout": None, "out_dtype": None}
        narrow = call.op(as_dtype_of(data, first.dtype), filters, **middle)
        sizes = [second.shape["OI".index(c)] if c in "OI" else 1 for c in attrs.kernel_layout]
        kept = ("groups", "data_layout", "kernel_layout", "out_layout")
        return call.op(narrow, op.reshape(second, sizes), **{name: attrs[name] for name in kept})

    def _summed(self, value: Expr, use: str | None) -> Expr:
        """`value` with its correction added in, which for one `use` is worth it only in part."""
        if value not in self._pending:
            return value
        weight, left, right = self._pending[value]
        if use and provably_equal(value.tensor_type.size, weight.tensor_type.size):
            raise UnsupportedError(
                f"{weight} cannot have an adapter, because all of it is used in {use}",
                hint="choose the weights of linear, matmul, embedding and convolution layers",
            )
        return value + as_dtype_of(left @ right * self._scale, value.dtype)
