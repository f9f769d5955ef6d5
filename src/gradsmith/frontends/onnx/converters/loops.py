"""`Loop` and `Scan`. They are unrolled only if short, or if their steps differ in form."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.bodies import TracedBody
from gradsmith.frontends.onnx.converters.axes import stacked, unstacked
from gradsmith.frontends.onnx.converters.sequences import MOST_UNROLLED, steps_to_unroll
from gradsmith.frontends.onnx.node import Collected, Growing, Node, Value, converts, fixed
from gradsmith.frontends.trip_counts import UNCOUNTED_STEPS, Carried, counted_steps
from gradsmith.ir import Dim, Expr, TensorType, const
from gradsmith.ir.dims import dim_max, dim_min
from gradsmith.ir.types import same_type
from gradsmith.ops import op
from gradsmith.ops.attributes import wrap_axis
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.tensor.shapes import moved, reshaped

# A loop over the axes of a shape is no longer than this. Unrolled, its results can decide shapes.
_FEW_STEPS = 8
_ENDLESS = (1 << 31) - 2  # exporters write "no limit" as the largest int32 or int64


def _best_form(node: Node, rolled: Callable[[], Any], unrolled: Callable[[int], Any]) -> Any:
    """The first form that works. If none does, the error is that of the loop."""
    return (
        node.attempt(partial(unrolled, _FEW_STEPS))
        or node.attempt(rolled)
        or node.attempt(partial(unrolled, MOST_UNROLLED))
        or rolled()
    )


def _histories(rows: Sequence[Sequence[Expr]], count: int) -> list[list[Expr]]:
    if count and not rows:
        raise UnsupportedError("that collects outputs from no steps")
    return [list(column) for column in zip(*rows, strict=True)]


def _tensors(values: Sequence[Value]) -> list[Expr]:
    if not all(isinstance(each, Expr) for each in values):
        raise UnsupportedError("that carries a sequence, other than to append once in each step")
    return [each for each in values if isinstance(each, Expr)]


def _unchanged(old: Sequence[Expr], new: Sequence[Value]) -> list[Expr]:
    """`new`, which must have the types of `old`."""
    for before, after in zip(old, found := _tensors(new), strict=True):
        if not same_type(before.type, after.type):
            raise UnsupportedError(f"whose step turns {before.type} into {after.type}")
    return found


@converts("Scan")
def scan(node: Node, *inputs: Expr) -> Any:
    count = len(inputs) - node["num_scan_inputs"]

    def option(name: str, index: int) -> int:
        return int(node[name][index]) if name in node.attributes else 0

    def flipped(x: Expr, name: str, index: int) -> Expr:
        return op.flip(x, 0) if option(name, index) else x

    columns: list[Expr] = []
    for index, x in enumerate(inputs[count:]):
        x = moved(x, wrap_axis(option("scan_input_axes", index), x.ndim), 0)
        x = node.sizes.fit_axis(x, 0, columns[0].shape[0]) if columns else x
        columns.append(flipped(x, "scan_input_directions", index))

    def step(carried: list[Expr], elements: list[Expr]) -> Any:
        results = node.run(node["body"], [*carried, *elements], closed=True)
        return _unchanged(carried, results[:count]), _tensors(results[count:])

    def unrolled(most: int) -> Any:
        steps, carried, rows = steps_to_unroll(columns[0].shape[0], most), inputs[:count], []
        for elements in zip(*(unstacked(x, 0, steps) for x in columns), strict=True):
            results = node.run(node["body"], [*carried, *elements])
            carried = tuple(results[:count])
            rows.append(results[count:])
        histories = _histories(rows, len(node.outputs) - count)
        return carried, [stacked(node.sizes, history, 0) for history in histories]

    final, outputs = _best_form(node, lambda: op.scan(step, [*inputs[:count]], columns), unrolled)
    for index, y in enumerate(outputs):
        y = flipped(y, "scan_output_directions", index)
        outputs[index] = moved(y, 0, wrap_axis(option("scan_output_axes", index), y.ndim))
    return *final, *outputs


@converts("Loop")
def loop(node: Node, limit: Expr | None, condition: Expr | None, *initial: Value) -> Any:
    operands = node, limit, condition, initial
    return _best_form(node, partial(_rolled, *operands), partial(_unrolled, *operands))


def _trip_count(node: Node, limit: Expr | None) -> Dim | None:
    if limit is None or node.weights.resolve(limit) is None:
        return None
    (count,) = node.dims(limit, "a trip count")
    return None if isinstance(count, int) and count >= _ENDLESS else dim_max(count, 0)


def _unrolled(
    node: Node, limit: Expr | None, condition: Expr | None, initial: Sequence[Value], most: int
) -> Any:
    steps = None if limit is None else fixed(node.dims(limit, "a trip count")[0], "trip count")
    steps_to_unroll(steps if steps is not None and steps < _ENDLESS else 0, most)
    carried, rows = list(initial), list[list[Expr]]()
    going = const(True) if condition is None else condition
    while steps is None or len(rows) < steps:
        if condition is not None and not node.constant(going, "a condition").item():
            break
        steps_to_unroll(len(rows) + 1, most)
        going, *results = node.run(node["body"], [const(len(rows), "int64"), going, *carried])
        carried = results[: len(initial)]
        rows.append(results[len(initial) :])
    histories = _histories(rows, len(node.outputs) - len(initial))
    return *carried, *(stacked(node.sizes, history, 0) for history in histories)


class _Step:
    """The body of a `Loop`, as a function of the step's number and the carried tensors."""

    def __init__(self, node: Node, condition: Expr | None, initial: Sequence[Value]) -> None:
        self.first = [x for x in initial if isinstance(x, Expr)]
        types = [TensorType((), "int64"), *(x.type for x in self.first)]
        self._body = TracedBody(partial(_step_results, node, condition, initial), types)
        self.going, self._following, self.collected = self._parts(self._body.results)

    def __call__(
        self, number: Expr, carried: Sequence[Expr]
    ) -> tuple[Expr, list[Expr], list[Expr]]:
        return self._parts(self._body(number, *carried))

    def _parts(self, results: list[Expr]) -> tuple[Expr, list[Expr], list[Expr]]:
        return results[0], results[1 : 1 + len(self.first)], results[1 + len(self.first) :]

    def bound(self, count: Dim | None) -> Dim:
        """The most steps to plan for, given the trip count if that is known."""
        number, *params = self._body.params
        carried: dict[Expr, Carried] = {number: Carried(const(0, "int64"), number + 1)}
        carried.update(zip(params, map(Carried, self.first, self._following), strict=True))
        if (counted := counted_steps(self.going, carried)) is None:
            return UNCOUNTED_STEPS if count is None else count
        return counted if count is None else dim_min(count, counted)


def _step_results(
    node: Node, condition: Expr | None, initial: Sequence[Value], number: Expr, *carried: Expr
) -> list[Expr]:
    """The condition, the carried tensors, what is appended to sequences, and the scan outputs."""
    given = iter(carried)
    args = [next(given) if isinstance(x, Expr) else Growing() if x == [] else x for x in initial]
    # The body runs only while the condition holds.
    true = op.broadcast_to(const(True), () if condition is None else condition.shape)
    going, *results = node.run(node["body"], [number, true, *args], closed=True)
    following, appended = [], []
    for before, after in zip(args, results, strict=False):
        if isinstance(before, Growing) and isinstance(after, Growing) and after.start is before:
            appended.append(after.item)
        else:
            following += _unchanged(_tensors([before]), [after])
    going = const(True) if condition is None else reshaped(going, ())
    return [going, *following, *_tensors([*appended, *results[len(args) :]])]


def _rolled(
    node: Node, limit: Expr | None, condition: Expr | None, initial: Sequence[Value]
) -> Any:
    step, count = _Step(node, condition, initial), _trip_count(node, limit)
    going = const(True) if condition is None else reshaped(condition, ())
    known = [node.weights.folder.value(each) for each in (going, step.going)]
    if count is not None and all(each is not None and each.item() for each in known):
        final, collected = op.scan(lambda x, n: step(n, x)[1:], step.first, op.iota(count))
    else:
        # If the conditions are known after all, unrolling gives the outputs a fixed length.
        unrolled = partial(_unrolled, node, limit, condition, initial, MOST_UNROLLED)
        if step.collected and (results := node.attempt(unrolled)):
            return results
        final, collected = _until_done(step, going, limit, step.bound(count))
    tensors, stacks = iter(final), iter(collected)
    ends = [next(tensors) if isinstance(x, Expr) else Collected(next(stacks)) for x in initial]
    return *ends, *stacks


def _until_done(
    step: _Step, going: Expr, limit: Expr | None, bound: Dim
) -> tuple[list[Expr], list[Expr]]:
    """The carried and the collected tensors of a loop whose number of steps depends on data."""

    def goes_on(state: Any) -> Any:
        number, going, _ = state
        return going if limit is None else going & (number < reshaped(limit, ()))

    def advanced(state: Any) -> Any:
        going, carried, collected = step(state[0], state[2])
        return (state[0] + 1, going, carried), collected

    start = const(0, "int64"), going, step.first
    if not step.collected:
        return op.while_loop(goes_on, lambda s: advanced(s)[0], start, max_steps=bound)[2], []

    def idle(state: Any) -> Any:
        return state, [op.zeros(y.shape, y.dtype) for y in step.collected]

    end, padded = op.scan(
        lambda state, _: op.cond(goes_on(state), advanced, idle, state), start, length=bound
    )
    unfinished = goes_on(end).astype("int64")
    is_done = op.equal(check_domain(unfinished, f"a Loop has not ended after {bound} steps"), 0)
    taken = op.bounded_range(op.where(is_done, end[0], 0), bound)
    final = [op.where(is_done, x, const(0, x.dtype)) for x in end[2]]
    return final, [op.gather(y, [taken]) for y in padded]
