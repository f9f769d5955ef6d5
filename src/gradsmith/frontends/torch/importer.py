"""From a model or an exported program to a module."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError, UnsupportedError
from gradsmith.frontends.backbone import BackboneBuilder
from gradsmith.frontends.dynamic import BATCH, Dynamic, checked_dynamic
from gradsmith.frontends.torch.branches import or_true
from gradsmith.frontends.torch.cache import cached_import
from gradsmith.frontends.torch.capture import PREFIX, sizes_may_be_one
from gradsmith.frontends.torch.conditions import (
    TracedResults,
    allow_small_sizes,
    is_faithful,
    required,
)
from gradsmith.frontends.torch.converters.registry import nn
from gradsmith.frontends.torch.examples import Example
from gradsmith.frontends.torch.failures import without_torch_logs
from gradsmith.frontends.torch.gradients import (
    refuse_exported_rules,
    refuse_module_hooks,
    refuse_tensor_hooks,
)
from gradsmith.frontends.torch.lengths import FixedAxisError
from gradsmith.frontends.torch.ranges.folding import fold_loops
from gradsmith.frontends.torch.ranges.tracing import TRACED_TURNS, UnevenLoopError
from gradsmith.frontends.torch.recorded import RecordedProgram
from gradsmith.frontends.torch.stand_ins import fill_stand_ins
from gradsmith.frontends.torch.trace import Converted, Trace
from gradsmith.frontends.torch.tracing import program_of
from gradsmith.frontends.torch.weights import TorchWeights
from gradsmith.ir import Expr, Function, IRModule, TensorType, Tuple, TupleItem, Var, rewrite
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.module.equality import structural_equal
from gradsmith.ir.types import same_type
from gradsmith.progress import working


@without_torch_logs()
@young_collections_only()
@working("importing the model")
def import_model(model: Any, example_inputs: Any, dynamic: Dynamic | None) -> IRModule:
    dynamic = checked_dynamic(dynamic)
    if isinstance(model, ExportedProgram):
        return _from_program(model, dynamic)
    if not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(
            f"from_torch takes a torch.nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise UnsupportedError("TorchScript cannot be imported", hint="pass the original model")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise InvalidValueError(f"{name} is not initialized", hint="run the model once first")
    refuse_module_hooks(model)
    example = Example(model, example_inputs, dynamic)
    with sizes_may_be_one():
        return cached_import(model, example, lambda: _from_model(model, example))


def _from_program(program: ExportedProgram, dynamic: Dynamic) -> IRModule:
    refuse_tensor_hooks(program.state_dict.items())
    refuse_exported_rules(program)
    trace, backbone = Trace(program), BackboneBuilder()
    for name in dynamic.keys() - trace.inputs.keys():
        raise InvalidValueError(f"dynamic names {name!r}, but the inputs are {list(trace.inputs)}")
    names: list[dict[int, str]] = []
    for name, fake in trace.inputs.items():
        batched = not names or str(fake.shape[:1]) == str(
            next(iter(trace.inputs.values())).shape[:1]
        )
        axes = {a: BATCH if a == 0 and batched else f"{name}_{a}" for a in range(fake.ndim)}
        for axis, chosen in dynamic.get(name, {}).items():
            if chosen is None or axis not in axes or isinstance(fake.shape[axis], int):
                raise InvalidValueError(
                    f"the program has no symbolic axis {axis} in {name} to name"
                )
            axes[axis] = chosen
        names.append(axes)
    types = trace.bind_sizes(names)
    inputs = [backbone.add_input(*pair) for pair in zip(trace.inputs, types, strict=True)]
    converted = trace.convert(inputs, TorchWeights(backbone, trace.state_dict()))
    if any(map(_is_statistic, converted.updates.values())):  # exported in train mode
        converted = converted._replace(updates=_updates_by_mode(converted.updates, {}))
    checked = {x: required(x, trace.sizes.conditions) for x in inputs}
    return _module(backbone, converted, checked)


def _from_model(model: torch.nn.Module, example: Example) -> IRModule:
    fill_stand_ins(model)
    trace, types = _traced(model, example)
    backbone = BackboneBuilder()
    inputs = [backbone.add_input(x.name, t) for x, t in zip(example.inputs, types, strict=True)]
    weights = TorchWeights(backbone, trace.state_dict())
    converted = trace.convert(inputs, weights)
    assumed = dict(trace.sizes.conditions)
    results: TracedResults = {}
    recorded = trace.program if isinstance(trace.program, RecordedProgram) else None
    with recorded.modes.watching() if recorded else nullcontext():  # a short cut may read a mode
        allow_small_sizes(trace, model, example, evaluating=False, known=results)
    if trace.in_eval_mode or (recorded and not recorded.modes.matters):
        return _module(
            backbone, converted, {x: required(x, trace.sizes.conditions) for x in inputs}
        )

    # What else depends on `self.training` shows only in a second trace. That cannot wait until a
    # prediction needs it, since the model may have changed by then.
    second, second_types = _traced(model, example, evaluating=True)
    if second_types != types:
        raise UnsupportedError(f"the model takes {types} in train mode but {second_types} in eval")
    if recorded and recorded.is_same_in_either_mode(second.program):
        for text, margin in assumed.items():  # as converting it would
            second.sizes.require(text, margin, firm=text in trace.sizes.firm)
    else:
        results = {}
        predicted = second.convert(inputs, weights)
        implied = trace.convert(inputs, weights, training=False)
        params = [*inputs, *dict.fromkeys(weights.vars.values())]
        converted = _in_both_modes(converted, predicted, implied, params)
    allow_small_sizes(second, model, example, evaluating=True, known=results)
    checked: dict[Var, Expr] = {}
    for x in inputs:
        checked[x] = required(x, trace.sizes.conditions)
        if trace.sizes.conditions != second.sizes.conditions:
            checked[x] = nn.by_mode(checked[x], required(x, second.sizes.conditions))
    return _module(backbone, converted, checked)


def _in_both_modes(
    trained: Converted, predicted: Converted, implied: Converted, params: Sequence[Var]
) -> Converted:
    """`implied` is what the ops of `trained` would compute for inference."""
    both = trained._replace(updates=_updates_by_mode(trained.updates, predicted.updates))
    first, second = (Function(params, each.checked_outputs) for each in (implied, predicted))
    if structural_equal(first, second):
        return both
    both = both._replace(outputs=_by_mode(trained.outputs, predicted.outputs))
    conditions = trained.condition, predicted.condition
    if all(each is None for each in conditions):
        return both
    return both._replace(condition=nn.by_mode(*map(or_true, conditions)))


def _fold_loops(trace: Trace, model: torch.nn.Module, example: Example, evaluating: bool) -> None:
    """Python after a loop has seen the turns that were traced, and must not have counted them."""
    if not (turns := fold_loops(trace.program)):
        return
    sizes = {name: x.shape[axis] for _, x, axes in example.inputs for axis, name in axes.items()}
    longer = {name: 2 * size for name, size in sizes.items()} if TRACED_TURNS in turns else None
    if not is_faithful(trace, model, example, evaluating, example.tensors(longer)):
        raise UnevenLoopError("the model then gives other results")


def _trace_of(model: torch.nn.Module, example: Example, evaluating: bool) -> Trace:
    in_eval_mode = evaluating or not any(module.training for module in model.modules())
    use = example.size_use
    try:
        trace = Trace(program_of(model, example, evaluating), PREFIX, in_eval_mode)
        if use.has_loops:
            _fold_loops(trace, model, example, evaluating)
        if not use.lists_rows or is_faithful(trace, model, example, evaluating, example.tensors()):
            return trace
    except Error:
        if not use.lists_rows:
            raise
    use.may_list_rows = use.lists_rows = False
    return _trace_of(model, example, evaluating)


def _traced(
    model: torch.nn.Module, example: Example, evaluating: bool = False
) -> tuple[Trace, list[TensorType]]:
    use = example.size_use
    try:
        return _typed(model, example, evaluating)
    except FixedAxisError as fixed:
        if use.has_loops:
            raise
        use.has_loops = True  # which is one way to fix a size
        try:
            return _typed(model, example, evaluating)
        except UnevenLoopError as error:
            fixed.message += f", in a loop that is no scan because {error.message}"
        except Error:
            pass
        raise fixed from None


def _typed(
    model: torch.nn.Module, example: Example, evaluating: bool
) -> tuple[Trace, list[TensorType]]:
    trace = _trace_of(model, example, evaluating)
    types = trace.bind_sizes([each.axes for each in example.inputs])
    for position, ((name, _, axes), type_) in enumerate(zip(example.inputs, types, strict=True)):
        for axis, dim in axes.items():
            if isinstance(type_.shape[axis], int):
                raise FixedAxisError(
                    f"axis {axis} of {name} cannot be the symbolic {dim}: the model fixes its size",
                    where=example.size_use.fixed_at.get((position, axis)),
                    hint=f"if another input has the axis {dim} too, name it there; to keep the "
                    f'example\'s size, pass dynamic={{"{name}": {{{axis}: None}}}}',
                )
    return trace, types


def _by_mode(training: Sequence[Expr], inference: Sequence[Expr]) -> list[Expr]:
    first, second = Tuple(training).type, Tuple(inference).type
    if not same_type(first, second):
        raise UnsupportedError(
            f"the model returns {first} in train mode but {second} in eval mode",
            hint="wrap it in a module that returns the same kinds of result in both",
        )
    return [nn.by_mode(*pair) for pair in zip(training, inference, strict=True)]


def _is_statistic(value: Expr) -> bool:
    return isinstance(value, TupleItem) and getattr(value.args[0], "op", None) is nn.batch_norm


def _updates_by_mode(training: dict[Var, Expr], inference: dict[Var, Expr]) -> dict[Var, Expr]:
    """Each buffer's new value in either mode. Batch norm's results know the mode themselves."""
    updates = {}
    for var in training | inference:
        new = training.get(var, var)
        knows_mode = _is_statistic(new) and var not in inference
        updates[var] = new if knows_mode else nn.by_mode(new, inference.get(var, var))
    return updates


def _module(backbone: BackboneBuilder, converted: Converted, checked: dict[Var, Expr]) -> IRModule:
    """The module, in which each input is replaced by its `checked` self."""
    outputs, updates = converted.checked_outputs, converted.updates
    replace: dict[Expr, Expr] = dict(checked.items())
    results = rewrite(Tuple([*outputs, *updates.values()]), replace=replace).args
    for var, value in zip(updates, results[len(outputs) :], strict=True):
        backbone.update(var, value)
    return backbone.module(results[: len(outputs)])
