"""A model's inputs, and which of their fixed axes become symbolic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx import GraphProto, ValueInfoProto

from gradsmith.errors import InvalidValueError
from gradsmith.frontends.dynamic import checked_dynamic, require_inputs
from gradsmith.ops.attributes import wrap_axis


class InputAxes(NamedTuple):
    """`named` has the user's names, by input and axis. The inputs in `single` have one row, and
    are to get a batch, which the user may have called `batch`."""

    named: dict[str, dict[int, str]]
    single: Sequence[str] = ()
    batch: str | None = None

    def names(self) -> list[str]:
        names = [name for axes in self.named.values() for name in axes.values()]
        return names if self.batch is None else [*names, self.batch]


def inputs_of(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that a call must give. Old exporters list the initializers too."""
    stored = {each.name for each in graph.initializer}
    stored |= {each.values.name for each in graph.sparse_initializer}
    return [each for each in graph.input if each.name not in stored]


def readings(graph: GraphProto, dynamic: Any) -> list[InputAxes]:
    """The ways to import `graph`, in the order to try them: row by row, then as it stands."""
    dynamic = checked_dynamic(dynamic)
    shapes = {each.name: each.type.tensor_type.shape.dim for each in inputs_of(graph)}
    require_inputs(dynamic, shapes)
    named: dict[str, dict[int, str]] = {name: {} for name in shapes}
    leading = {name: dims[0].dim_value for name, dims in shapes.items() if dims}  # 0 if symbolic
    for name, axes in dynamic.items():
        for given, label in axes.items():
            axis = wrap_axis(given, len(shapes[name]))
            if label is not None:
                named[name][axis] = label
            elif shapes[name][axis].dim_value <= 0:
                raise InvalidValueError(
                    f"the file gives axis {axis} of {name} no size to fix it at"
                )
            elif axis == 0:
                del leading[name]
    plain = InputAxes(named)
    single = [name for name, size in leading.items() if size == 1]
    labels = {named[name][0] for name in single if 0 in named[name]}
    rest = {
        name: {axis: label for axis, label in axes.items() if axis or name not in single}
        for name, axes in named.items()
    }
    has_batch = any(size <= 0 or 0 in rest[name] for name, size in leading.items())
    others = {
        *InputAxes(rest).names(),
        *(dim.dim_param for dims in shapes.values() for dim in dims),
    }
    is_tied = len(labels) > 1 or not labels.isdisjoint(others)
    if has_batch or is_tied or not single or not (labels or single[0] == next(iter(leading))):
        return [plain]
    return [InputAxes(rest, single, next(iter(labels), None)), plain]
