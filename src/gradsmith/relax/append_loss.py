"""AppendLoss: a backbone and a loss, joined into one function."""

from collections.abc import Mapping, Sequence

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Binding, Block, Function, IRModule, located
from gradsmith.ir.dims import Atom, Dim, symbol
from gradsmith.ir.graph import postorder, rebuilt
from gradsmith.ir.module.verifier import parameter_symbols, verify_function
from gradsmith.ir.nodes import Expr, Invoke, Tuple, TupleItem, Var, resize
from gradsmith.ir.types import TensorType, TupleType, substitute_type
from gradsmith.ir.unify import unify


class AppendLoss:
    """A pass that adds `new_func_name`, by default `<func_name>_loss`, to a module.

    The first `num_backbone_outputs` results of the backbone `func_name` feed the first parameters
    of `loss_function`. The new function takes the backbone's parameters and then the loss's other
    ones, and returns the loss, or `(loss, *other backbone results)` if there are any.
    """

    def __init__(
        self,
        func_name: str,
        loss_function: Function,
        num_backbone_outputs: int = 1,
        new_func_name: str | None = None,
    ) -> None:
        if not isinstance(loss_function, Function):
            raise InvalidTypeError(
                f"AppendLoss takes the loss as a Function, not {loss_function!r:.80}",
                hint="call a loss with the types of its arguments to get one",
            )
        if not isinstance(num_backbone_outputs, int) or num_backbone_outputs < 1:
            raise InvalidValueError(
                f"num_backbone_outputs must be a positive integer, not {num_backbone_outputs!r}"
            )
        self._func_name, self._loss_function = func_name, loss_function
        self._num_backbone_outputs = num_backbone_outputs
        self._new_func_name = f"{func_name}_loss" if new_func_name is None else new_func_name

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule):
            raise InvalidTypeError(f"AppendLoss applies to a module, not to {mod!r:.80}")
        backbone, loss = mod[self._func_name], self._loss_function
        count = self._num_backbone_outputs
        if self._new_func_name in mod:
            raise InvalidValueError(
                f"the module already has a function {self._new_func_name!r}",
                hint="choose another with new_func_name",
            )
        _check_backbone(self._func_name, backbone, count)
        _check_loss(loss, count)
        joined = _join(self._new_func_name, backbone, loss, count)
        return mod.with_functions({self._new_func_name: joined})


def _check_one_block(what: str, function: Function) -> None:
    blocks = [block for block in function.blocks if block.bindings]
    if len(blocks) != 1 or not blocks[0].dataflow:
        kinds = ["a dataflow block" if b.dataflow else "bindings outside one" for b in blocks]
        raise InvalidValueError(
            f"{what} must be exactly one dataflow block, but has {', then '.join(kinds) or 'none'}"
        )
    verify_function(function)


def _check_backbone(name: str, backbone: Function, count: int) -> None:
    if not isinstance(backbone, Function):
        raise InvalidTypeError(f"the backbone {name} is a loop function")
    _check_one_block(f"the backbone {name}", backbone)
    returned = backbone.ret_type
    results = returned.fields if isinstance(returned, TupleType) else (returned,)
    if any(isinstance(result, TupleType) for result in results):
        raise InvalidTypeError(f"the backbone {name} returns a nested tuple: {returned}")
    if len(results) < count:
        raise InvalidValueError(
            f"num_backbone_outputs is {count}, but the backbone {name} has {len(results)} results"
        )


def _check_loss(loss: Function, count: int) -> None:
    _check_one_block(f"the loss {loss.name}", loss)
    if not isinstance(loss.ret_type, TensorType):
        raise InvalidTypeError(f"the loss must return a scalar, not the tuple {loss.ret_type}")
    if loss.ret_type.shape:
        raise ShapeError(f"the loss must return a scalar, not {loss.ret_type}")
    if len(loss.params) < count:
        raise InvalidValueError(
            f"num_backbone_outputs is {count}, but the loss has {len(loss.params)} parameters"
        )
    for _, value in loss.bindings:
        if isinstance(value, Invoke):
            raise InvalidValueError(f"the loss calls {value.callee}, a function of another module")


def _copy(
    function: Function, images: dict[Expr, Expr], sizes: Mapping[Atom, Dim], bindings: list[Binding]
) -> Expr:
    """The result of `function`, whose bindings are copied over fresh variables and `sizes`."""
    for var, value in function.bindings:
        for node in postorder([value], stop=images) if sizes else ():
            with located(node.origin):
                images[node] = resize(node, [images[arg] for arg in node.args], sizes)
        copy = rebuilt(value, images)
        images[var] = fresh = Var(var.name_hint, copy.type)
        bindings.append(Binding(fresh, copy))
    return rebuilt(function.result, images)


def _join(name: str, backbone: Function, loss: Function, count: int) -> Function:
    bindings: list[Binding] = []
    own = {param: Var(param.name_hint, param.type) for param in backbone.params}
    images: dict[Expr, Expr] = dict(own.items())
    returned = _copy(backbone, images, {}, bindings)
    outputs = {images[var] for block in backbone.blocks for var in block.outputs}
    results = _fields(returned, bindings)
    consumed, others = results[:count], results[count:]

    sizes = _loss_sizes(backbone, loss, consumed)
    rest = {p: Var(p.name_hint, substitute_type(p.type, sizes)) for p in loss.params[count:]}
    images = dict(zip(loss.params, [*consumed, *rest.values()], strict=True))
    value = _copy(loss, images, sizes, bindings)
    outputs -= {returned, *consumed}
    outputs.update(images[var] for block in loss.blocks for var in block.outputs)
    outputs.update([value, *others])

    block = Block(tuple(bindings), True, frozenset(var for var, _ in bindings if var in outputs))
    attrs = dict(backbone.attrs)
    if "global_symbol" in attrs:
        attrs["global_symbol"] = name
    result = Tuple([value, *others]) if others else value
    return Function([*own.values(), *rest.values()], result, blocks=[block], attrs=attrs, name=name)


def _fields(returned: Expr, bindings: list[Binding]) -> Sequence[Expr]:
    """The backbone's results. A variable that holds a tuple is taken apart by new bindings."""
    if isinstance(returned.type, TensorType):
        return [returned]
    if isinstance(returned, Tuple):
        return returned.args
    items = [TupleItem(returned, index) for index in range(len(returned.type.fields))]
    added = [Binding(Var(f"{returned}_{item.index}", item.type), item) for item in items]
    bindings += added
    return [var for var, _ in added]


def _loss_sizes(backbone: Function, loss: Function, results: Sequence[Expr]) -> dict[Atom, Dim]:
    """The loss's dimensions in the backbone's terms.

    One that the results do not determine stays the loss's own, even if the backbone has another of
    the same name.
    """
    fed = loss.params[: len(results)]
    try:
        sizes = unify(
            [f"the loss's parameter {param}" for param in fed],
            [param.type for param in fed],
            [result.type for result in results],
        )
    except Error as error:
        error.message = f"the backbone's results do not fit the loss: {error.message}"
        raise
    ours = {each.name for each in parameter_symbols(backbone.params)}
    taken = ours | {each.name for each in parameter_symbols(loss.params)}
    for each in parameter_symbols(loss.params):
        if each not in sizes and each.name in ours:
            fresh = each.name
            while fresh in taken:
                fresh += "_"
            taken.add(fresh)
            sizes[each] = symbol(fresh)
    return {name: size for name, size in sizes.items() if size != name.dim}
