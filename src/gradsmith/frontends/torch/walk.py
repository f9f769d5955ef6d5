"""Walking a traced program and converting it node by node."""

import inspect
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

from gradsmith.errors import Error, UnsupportedError
from gradsmith.frontends.backbone import MissingOps
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.autograd_ops import NAMESPACE, AutogradConverter
from gradsmith.frontends.torch.branches import assumed, checked
from gradsmith.frontends.torch.converters import Site, converter_for
from gradsmith.frontends.torch.converters.complex import COMPLEX_CONVERTERS, Complex
from gradsmith.frontends.torch.converters.selection import COUNTING
from gradsmith.frontends.torch.decompose import Decomposition, Invocation, decompose
from gradsmith.frontends.torch.failures import FROM_DATA
from gradsmith.frontends.torch.frames import line_in
from gradsmith.frontends.torch.ranges.converting import last_turn, scanned
from gradsmith.frontends.torch.ranges.folding import last_of, python_loop
from gradsmith.frontends.torch.sizes import TraceSizes
from gradsmith.frontends.torch.subgraphs import CONTROL_FLOW
from gradsmith.frontends.torch.tensors import constant, dtype_of
from gradsmith.frontends.torch.trees import leaves_of, mapped
from gradsmith.ir import Expr, Origin, TensorType, Tuple, Var, located
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.origin import current_origin
from gradsmith.ir.types import same_shape, same_type
from gradsmith.ops.branches import provided
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.ops.primitives.views import reshape

# Stands for a value that could not even be typed. What depends on it is only looked up.
_LOST = object()

# What these assert is in the types, or among the conditions on sizes.
_ASSERTIONS = {
    "_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range",
    "sym_constrain_range_for_size",
}  # fmt: skip
# Where these have nothing to do, their result is the very tensor and no view of it.
_RETURNS_SELF = re.compile(r"(to|type_as|contiguous|\w*dropout)\.")
_PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}


class _Schema(NamedTuple):
    """What each call needs of an op's schema, which is slow to read."""

    positional: tuple[tuple[str, Any], ...]  # each with its default
    keywords: tuple[tuple[str, Any], ...]  # those that a converter takes
    destination: int | str | None  # the argument that the result goes to; new strides are no result
    may_alias: bool
    draws: bool


@cache
def _schema(target: Any) -> _Schema:
    declared = target._schema.arguments
    options = [x for x in declared if x.kwarg_only and not x.is_out and x.name not in _PLACEMENT]
    destination = next((x.name for x in declared if x.is_out), None)
    if destination is None and declared and declared[0].is_write:
        destination = None if torch.Tag.inplace_view in target.tags else 0
    return _Schema(
        tuple((x.name, x.default_value) for x in declared if not x.kwarg_only),
        tuple((x.name, x.default_value) for x in options),
        destination,
        bool(declared and declared[0].alias_info),
        torch.Tag.nondeterministic_seeded in target.tags,
    )


@cache
def _takes(converter: Any, target: Any) -> bool:
    schema = _schema(target)
    try:
        inspect.signature(converter).bind(None, *schema.positional, **dict(schema.keywords))
    except TypeError:
        return False
    return True


@dataclass
class Walk:
    """One conversion of a trace. Whatever cannot be converted is noted in `missing`.

    Given `keyed`, the graph has no modes. An op that draws then gets its keys at once, from
    `keyed(results, operands)`.
    """

    sizes: TraceSizes
    has_gradient: Callable[[Expr], bool]
    missing: MissingOps
    prefix: str = ""
    training: bool = True
    in_eval_mode: bool = False
    keyed: Callable[[Expr, list[Expr]], Expr] | None = None
    # One for each assertion so far, which includes those before it.
    conditions: list[Expr] = field(default_factory=list)
    autograd: AutogradConverter = field(default_factory=AutogradConverter)
    _operands: set[Expr] = field(default_factory=set)
    # Equal calls may share an invocation, which is kept here so that its id stays its own.
    _parts: dict[int, tuple[Invocation, Decomposition | None]] = field(default_factory=dict)

    def run(self, module: Any, args: Sequence[Any], tracked: bool = True) -> Any:
        """The outputs of a graph module. Unless `tracked`, it runs under `torch.no_grad()`."""
        values: dict[fx.Node, Any] = {}
        given = iter(args)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                values[node] = MutableTensor(constant(found)) if torch.is_tensor(found) else found
            elif node.op == "output":
                return fx.map_arg(node.args[0], values.__getitem__)
            else:
                origin = self._origin(node)
                with located(origin):
                    try:
                        values[node] = self._call(node, values, tracked)
                    except Error as error:
                        on_data = FROM_DATA.search(error.message)
                        reason = "a size depends on the data" if on_data else error.message
                        line = line_in(node.meta.get("stack_trace") or "")
                        self.missing.add(_name(node), origin.layer, reason, line)
                        values[node] = self._stand_in(node.meta.get("val"))
                    if self.sizes.counts.conditions and not self.keyed:
                        self._test_counts(line_in(node.meta.get("stack_trace") or ""))
        raise AssertionError("a graph ends with its output")

    def _test_counts(self, line: str | None) -> None:
        for text, margin in self.sizes.counts.conditions.items():
            earlier = self.conditions[-1] if self.conditions else None
            self.conditions.append(assumed(earlier, text, margin, line))
        self.sizes.counts.conditions.clear()

    def _origin(self, node: fx.Node) -> Origin:
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        if not paths:
            return current_origin()._replace(name=node.name)
        return Origin(node.name, f"{paths[-1]}.".removeprefix(self.prefix)[:-1])

    def _call(self, node: fx.Node, values: dict[fx.Node, Any], tracked: bool) -> Any:
        args: Any = fx.map_arg(node.args, values.__getitem__)
        kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
        name, result = _name(node).rpartition(".")[2], node.meta.get("val")
        lost = any(leaf is _LOST for leaf in leaves_of((args, kwargs)))
        if name == "_assert_scalar" and not lost:
            self.sizes.assume(args[0])
        if name == "_assert_async" and not self.keyed:
            if not lost:
                earlier = self.conditions[-1] if self.conditions else None
                self.conditions.append(checked(earlier, args[0].read(), node))
            return None
        if name in _ASSERTIONS:
            return None
        if node.target is operator.getitem:
            return _LOST if args[0] is _LOST else args[0][args[1]]
        if isinstance(result, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            return _LOST if lost else self._number(result)
        if name == "wrap_with_set_grad_enabled":
            return self.run(args[1], args[2:], tracked=args[0])
        if name == "wrap_with_autocast" and not (args[2] and args[0] == "cpu"):
            return self.run(args[4], args[5:], tracked)
        if isinstance(node.target, HigherOrderOperator) and name in CONTROL_FLOW:
            if lost:
                return _LOST
            results = CONTROL_FLOW[name](self._body, *args)
            return [MutableTensor(y if tracked else stop_gradient(y)) for y in results]
        if node.target is python_loop:
            return _LOST if lost else self._loop(tracked, *args)
        if node.target is last_of:
            return _LOST if lost else last_turn(self.sizes, *args)
        if not isinstance(node.target, OpOverload):
            raise UnsupportedError("")
        if node.target.namespace == NAMESPACE:
            return _LOST if lost or self.missing else getattr(self.autograd, name)(*args)
        if lost:
            if converter_for(node.target) is None and decompose(Invocation.of(node)) is None:
                raise UnsupportedError("")
            return _LOST
        if not tracked:
            args, kwargs = mapped(_untracked, (args, kwargs), MutableTensor)
        used = [
            each.args[1] for each in node.users if each.target is operator.getitem and each.users
        ]
        return self.apply(Invocation.of(node), args, kwargs, used)

    def _body(self, module: Any, args: Sequence[Any]) -> Any:
        """The outputs of a loop's or a branch's graph, whose assertions count only if it runs."""
        inner = replace(self, conditions=[])
        return mapped(
            lambda y: MutableTensor(provided(inner.conditions[-1:], y.read())),
            inner.run(module, args),
            MutableTensor,
        )

    def _loop(self, tracked: bool, module: Any, *operands: Any) -> list[MutableTensor]:
        def turn(args: list[Any]) -> Any:
            inner = replace(self, conditions=[])
            results = inner.run(module, args, tracked)
            if inner.conditions or any(y is _LOST for y in results):
                raise UnsupportedError("it branches on a tensor" if inner.conditions else "")
            return results

        return scanned(turn, lambda x, value: x.write(value, self.has_gradient), *operands)

    def _number(self, value: Any) -> Any:
        if isinstance(value, torch.SymFloat):
            return self.sizes.real(value)
        return self.sizes.dim(value) if isinstance(value, torch.SymInt) else value

    def apply(
        self, invocation: Invocation, args: Any, kwargs: Any, used: Sequence[Any] = ()
    ) -> Any:
        """The op on `args` and `kwargs`. Of several results, those not `used` may be None."""
        target = invocation.target
        if target.overloadpacket.__name__ in COUNTING:
            self._name_counts(invocation, args, kwargs)
        types = mapped(self._type, invocation.result, torch.Tensor)
        try:
            result = self._converted(invocation, types, args, kwargs)
            for index in used if isinstance(result, tuple | list) else ():
                if result[index] is None:
                    raise UnsupportedError(f"its result {index} is used")
        except UnsupportedError:
            if id(invocation) not in self._parts:
                self._parts[id(invocation)] = invocation, decompose(invocation)
            if (parts := self._parts[id(invocation)][1]) is None:
                raise
            leaves = pytree.tree_leaves((args, kwargs))
            if any(isinstance(x, Expr) and n not in parts.positions for n, x in enumerate(leaves)):
                raise  # a number that varies, of which the decomposition has only an example
            # A gap is reported under the name of the op that the user's model calls.
            inner = replace(self, missing=MissingOps())
            outputs = inner.run(parts.module, [leaves[index] for index in parts.positions])
            for guard in parts.guards:
                self.sizes.assume(guard)
            if inner.missing:
                raise
            return outputs
        if isinstance(types, TensorType):
            result = _conformed(result, types)
        else:
            result = pytree.tree_map(_conformed, result, types)
        if (written := _schema(target).destination) is not None:
            destination = args[0] if written == 0 else kwargs[written]
            if not isinstance(result, Expr) or not same_type(destination.read().type, result.type):
                raise UnsupportedError("it resizes the tensor that it writes to")
            destination.write(result, self.has_gradient)
            destination.is_copy, destination.is_used = result in self._operands, False
            return destination
        source = args[0] if _is_view(invocation, result, args) else None
        if source is not None and result is source.read() and _RETURNS_SELF.match(target.__name__):
            return source
        return mapped(lambda x: MutableTensor(x, source, x in self._operands), result, Expr)

    def _use(self, tensor: MutableTensor) -> Expr:
        self._operands.add(value := tensor.use())
        return value

    def _name_counts(self, invocation: Invocation, args: Any, kwargs: Any) -> None:
        """Learn what the sizes that PyTorch has just made up stand for."""
        counts, fakes = self.sizes.counts, leaves_of(invocation.result)
        if any(counts.is_new(size) for fake in fakes for size in fake.shape):
            results = leaves_of(self._converted(invocation, None, args, kwargs))
            for fake, result in zip(fakes, results, strict=True):
                counts.adopt(fake.shape, result.shape)

    def _converted(self, invocation: Invocation, types: Any, args: Any, kwargs: Any) -> Any:
        target, is_complex = invocation.target, any(map(_is_complex, leaves_of(invocation.result)))
        paired = _complex_operands(invocation, args, kwargs)
        if is_complex or paired:
            if (converter := converter_for(target, COMPLEX_CONVERTERS)) is None:
                raise UnsupportedError("on complex numbers")
        elif (converter := converter_for(target)) is None:
            raise UnsupportedError("")
        if not _takes(converter, target):
            raise UnsupportedError(f"in the overload {target.__name__}")
        schema = _schema(target)
        positional = [*args, *(kwargs.get(*each) for each in schema.positional[len(args) :])]
        keywords = {name: kwargs.get(name, default) for name, default in schema.keywords}

        def write(position: int, value: Expr) -> None:
            positional[position].write(
                stop_gradient(value) if self.keyed else value, self.has_gradient
            )

        def read(x: MutableTensor) -> Expr | Complex:
            return Complex(self._use(x)) if x in paired else self._use(x)

        site = Site(types, self.sizes, self.training, write, self.in_eval_mode, is_complex)
        operands, options = mapped(read, (positional, keywords), MutableTensor)
        if self.sizes.counts.theirs:
            operands, options = mapped(self.sizes.respelled, (operands, options), Expr)
        result = converter(site, *operands, **options)
        if self.keyed is not None and schema.draws:
            given = [x for x in leaves_of((operands, options)) if isinstance(x, Expr)]
            made = [result] if isinstance(result, Expr) else list(result)
            drawn = iter(self.keyed(Tuple(x for x in made if x is not None), given).args)
            made = [x if x is None else next(drawn) for x in made]
            result = made[0] if isinstance(result, Expr) else made
        return type(types)(result) if isinstance(types, tuple | list) else result

    def _type(self, tensor: torch.Tensor) -> TensorType:
        shape = (*tensor.shape, 2) if tensor.is_complex() else tensor.shape
        return TensorType(map(self.sizes.dim, shape), dtype_of(tensor.dtype.to_real()))

    def _stand_in(self, result: Any) -> Any:
        """Values of the right types, so that the walk can go on and find every other gap."""
        try:
            return pytree.tree_map(
                lambda x: (
                    MutableTensor(Var("missing", self._type(x))) if torch.is_tensor(x) else _LOST
                ),
                result,
            )
        except UnsupportedError:
            return _LOST


def _name(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target.overloadpacket)
    return str(getattr(node.target, "__name__", node.target))


def _is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype.is_complex


def _complex_operands(invocation: Invocation, args: Any, kwargs: Any) -> list[Any]:
    fakes = leaves_of((invocation.args, invocation.kwargs))
    if not any(map(_is_complex, fakes)):
        return []
    return [
        x for x, fake in zip(leaves_of((args, kwargs)), fakes, strict=True) if _is_complex(fake)
    ]


def _untracked(tensor: MutableTensor) -> MutableTensor:
    return tensor.detached() if is_float(tensor.read().dtype) else tensor


def _conformed(value: Expr | None, type_: TensorType | None) -> Any:
    """`value` with the type that PyTorch gives it. Sizes may be spelled differently."""
    if value is None or type_ is None:
        return None
    if not same_shape(value.shape, type_.shape):
        pairs = zip(value.shape, type_.shape, strict=False)
        if value.ndim != type_.ndim or any(isinstance(a - b, int) and a != b for a, b in pairs):
            raise UnsupportedError(f"it would give {value.type} where PyTorch gives {type_}")
        value = reshape(value, type_.shape)
    return as_dtype_of(value, type_.dtype)


def _is_view(invocation: Invocation, result: Any, args: Any) -> bool:
    target, fakes, options, outputs, is_live = invocation
    if not args or not isinstance(args[0], MutableTensor):
        return False
    if torch.Tag.inplace_view in target.tags:
        return True
    unchanged = result is args[0].read()
    if unchanged and "dropout" in str(target):
        # One that is off copies only while being traced. One that is on stays a copy, even as
        # it is written for inference, since that is what setting the mode makes of it.
        return not all(fakes[1:3])
    if not unchanged and not _schema(target).may_alias:
        return False
    if not is_live:  # whether reshape, contiguous or type_as copies depends on its arguments
        with fakes[0].fake_mode, enable_python_dispatcher():
            outputs = target(*fakes, **options)
    outputs = leaves_of(outputs)
    return bool(outputs) and outputs[0].untyped_storage() is fakes[0].untyped_storage()
