"""A model's inputs, and which of their fixed axes become symbolic."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from onnx import GraphProto, ValueInfoProto

from gradsmith.errors import InvalidValueError
from gradsmith.frontends.dynamic import BATCH, checked_dynamic, require_inputs
from gradsmith.ops.attributes import wrap_axis


class InputAxes(NamedTuple):
    """`named` has the user's names, by input and axis. `single` has the axis on which an input has
    one row and is to get a batch, which the user may have called `batch`."""

    named: dict[str, dict[int, str]]
    single: Mapping[str, int] = MappingProxyType({})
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
    rows = {name: 0 for name, dims in shapes.items() if dims}  # the axis that counts them
    for name, axes in dynamic.items():
        for given, label in axes.items():
            axis = wrap_axis(given, len(shapes[name]))
            if label is not None:
                named[name][axis] = label
            elif shapes[name][axis].dim_value <= 0:
                raise InvalidValueError(
                    f"the file gives axis {axis} of {name} no size to fix it at"
                )
            elif axis == rows.get(name) == 0:
                del rows[name]
            if label == BATCH:
                rows[name] = axis
    plain = InputAxes(named)
    counts = {name: shapes[name][axis].dim_value for name, axis in rows.items()}  # 0 if symbolic
    single = {name: axis for name, axis in rows.items() if counts[name] == 1}
    labels = {named[name][axis] for name, axis in single.items() if axis in named[name]}
    rest = {
        name: {axis: label for axis, label in axes.items() if axis != single.get(name)}
        for name, axes in named.items()
    }
    has_batch = any(counts[name] <= 0 or axis in rest[name] for name, axis in rows.items())
    in_file = (dim.dim_param for dims in shapes.values() for dim in dims)
    is_tied = len(labels) > 1 or not labels.isdisjoint([*InputAxes(rest).names(), *in_file])
    if has_batch or is_tied or not (labels or next(iter(rows), None) in single):
        return [plain]
    return [InputAxes(rest, single, next(iter(labels), None)), plain]
