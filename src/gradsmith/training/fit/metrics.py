"""The user's metrics: functions of a whole data set, and objects that take it batch by batch."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Array, TupleType, Var
from gradsmith.ir.routine import Routine
from gradsmith.ir.types import tensor_types
from gradsmith.runtime.arrays import as_array
from gradsmith.training.data.rows import axis_of_rows, joined


@runtime_checkable
class Accumulating(Protocol):
    """A metric in the manner of torchmetrics. It may also have `reset`."""

    def update(self, *predictions_and_targets: Any) -> Any: ...

    def compute(self) -> Any: ...


Metric: TypeAlias = Callable[..., Any] | Accumulating
Metrics: TypeAlias = str | Metric | Iterable[str | Metric] | Mapping[str, Metric] | None


def as_metrics(given: Metrics) -> dict[str, Metric | None]:
    """The metrics by name. None stands for the one that is built in."""
    items: Any = [] if given is None else given
    if isinstance(items, Accumulating | str) or not isinstance(items, Iterable):
        items = [items]
    pairs = items.items() if isinstance(items, Mapping) else [(_name(x), x) for x in items]
    metrics: dict[str, Metric | None] = {}
    for name, metric in pairs:
        is_users = callable(metric) or isinstance(metric, Accumulating)
        if not is_users and (name, metric) != ("accuracy", "accuracy"):
            raise InvalidTypeError(
                'a metric is "accuracy", a function of (predictions, targets) or an object with '
                f"update and compute, not {metric!r}"
            )
        if name in metrics or name in ("loss", "lr") or not isinstance(name, str):
            raise InvalidValueError(f"the metric {name!r} needs another name", hint="use a dict")
        metrics[name] = metric if is_users else None
    return metrics


def _name(metric: Any) -> str:
    if isinstance(metric, Accumulating):
        return type(metric).__name__
    return getattr(metric, "__name__", str(metric))


class Scorer:
    """One pass of `metrics` over a data set. Batches are kept only if a function needs them."""

    def __init__(
        self, predict: Routine, targets: Sequence[Var], metrics: Mapping[str, Metric]
    ) -> None:
        self._metrics = {name: _fresh(metric) for name, metric in metrics.items()}
        self._objects = [each for each in self._metrics.values() if isinstance(each, Accumulating)]
        result, inputs = predict.graph.result.type, predict.arguments
        self._is_tuple = isinstance(result, TupleType)
        self.axes = [axis_of_rows(type_.shape, inputs) for type_ in tensor_types(result)]
        self._target_axes = [axis_of_rows(each.shape, inputs) for each in targets]
        self._predictions: list[Sequence[Array]] = []
        self._targets: list[Sequence[Array]] = []

    def add(self, predictions: Sequence[Array], targets: Sequence[Any]) -> None:
        arrays = [np.array(as_array(each)) for each in targets]  # a loader may reuse its memory
        for metric in self._objects:
            convert = _converter(metric)
            metric.update(self._packed([*map(convert, predictions)]), *map(convert, arrays))
        if len(self._objects) < len(self._metrics):
            self._predictions.append(predictions)
            self._targets.append(arrays)

    def results(self) -> dict[str, float]:
        arguments = self._whole_set() if self._predictions else []
        results: dict[str, float] = {}
        for name, metric in self._metrics.items():
            value = metric.compute() if isinstance(metric, Accumulating) else metric(*arguments)
            for key, number in _numbers(name, value):
                if key in results or key == "loss":
                    raise InvalidValueError(f"the metric {name!r} gives a second {key!r}")
                results[key] = number
        return results

    def _whole_set(self) -> list[Any]:
        predictions = [
            np.stack(parts) if axis is None else _whole(parts, axis, "predictions")
            for parts, axis in zip(zip(*self._predictions, strict=True), self.axes, strict=True)
        ]
        targets = zip(zip(*self._targets, strict=True), self._target_axes, strict=True)
        return [self._packed(predictions), *(_whole(*each, "targets") for each in targets)]

    def _packed(self, predictions: Sequence[Any]) -> Any:
        return tuple(predictions) if self._is_tuple else predictions[0]


def _fresh(metric: Metric) -> Metric:
    if not isinstance(metric, Accumulating):
        return metric
    if not hasattr(metric, "reset"):
        return copy.deepcopy(metric)
    metric.reset()
    return metric


def _converter(metric: Accumulating) -> Callable[[Array], Any]:
    """torchmetrics' metrics are PyTorch modules, and take only tensors."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(metric, torch.nn.Module):
        return np.asarray
    return lambda x: torch.tensor(np.asarray(x, "float32" if x.dtype.name == "bfloat16" else None))


def _whole(parts: Sequence[Array], axis: int | None, what: str) -> Array:
    if (whole := joined(parts, axis)) is None:
        raise ShapeError(
            f"a metric that is a function gets the whole set, but the batches' {what} differ in "
            "shape and cannot be joined",
            hint="pad the batches alike, or give an object with update(predictions, targets) and "
            "compute()",
        )
    return whole


def _numbers(name: str, value: Any) -> list[tuple[str, float]]:
    """A dict gives numbers under its own keys, and an array under `name_0`, `name_1` and so on."""
    if isinstance(value, Mapping):
        return [pair for key, each in value.items() for pair in _numbers(str(key), each)]
    numbers = as_array(value, f"the result of the metric {name!r}").ravel()
    if len(numbers) == 1:
        return [(name, float(numbers[0]))]
    return [(f"{name}_{index}", float(number)) for index, number in enumerate(numbers)]
