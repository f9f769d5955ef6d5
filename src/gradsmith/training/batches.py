"""Data sets as batches: arrays cut into rows, or any iterable of (inputs, targets)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Array, Var
from gradsmith.runtime.arrays import as_argument
from gradsmith.training.arguments import in_order
from gradsmith.training.initial import generator
from gradsmith.training.settings import as_count
from gradsmith.training.step import Step

# The batch sizes where none is given.
TRAINING_ROWS, EVALUATION_ROWS = 32, 256

# The number of rows, and the inputs followed by the targets.
Batch: TypeAlias = tuple[int, Sequence[Any]]


class ArrayBatches:
    """Arrays, which may be memory-mapped, read a batch at a time.

    An array with k times as many rows as the first input moves in groups of k. One that has the
    fixed shape of its parameter, such as a loss's class weights, goes whole into every batch.
    """

    def __init__(
        self, params: Sequence[Var], values: Sequence[Any], batch_size: int | None, usual: int
    ) -> None:
        pairs = list(zip(params, values, strict=True))
        self._arrays = [
            np.asarray(x) if isinstance(x, np.ndarray) else as_argument(x, p.tensor_type, str(p))
            for p, x in pairs
        ]
        for param, array in zip(params, self._arrays, strict=True):
            sizes = zip(param.shape[1:], array.shape[1:], strict=False)
            if array.ndim != param.ndim or any(isinstance(a, int) and a != b for a, b in sizes):
                raise ShapeError(
                    f"{param} must have the shape {param.shape}, but has {array.shape}"
                )
        lead = next((index for index, param in enumerate(params) if param.ndim), None)
        if lead is None or not len(self._arrays[lead]):
            raise InvalidValueError("the data set has no rows")
        self.rows, fixed = len(self._arrays[lead]), params[lead].shape[0]
        if batch_size is None:
            batch_size = fixed if isinstance(fixed, int) else usual
        self.batch_size = as_count("batch_size", batch_size)
        if isinstance(fixed, int) and (self.batch_size != fixed or self.rows % fixed):
            raise ShapeError(
                f"{params[lead]} takes exactly {fixed} rows, so {self.rows} rows cannot come in "
                f"batches of {self.batch_size}",
                hint='give its first axis a name, such as "n", to take any number',
            )
        self._groups = [
            self._group(param, array, params[lead])
            for param, array in zip(params, self._arrays, strict=True)
        ]
        self.count = -(-self.rows // self.batch_size)
        self.description = f"{self.rows} rows in batches of {self.batch_size}"

    def _group(self, param: Var, array: Array, lead: Var) -> int:
        """How many rows of `array` go with one of `lead`, or 0 if it is not to be cut."""
        if not param.ndim or (len(array) == param.shape[0] and param.shape[0] != lead.shape[0]):
            return 0
        if not len(array) or len(array) % self.rows:
            raise ShapeError(f"{lead} has {self.rows} rows, but {param} has {len(array)}")
        return len(array) // self.rows

    def batches(self, start: int = 0, shuffle: tuple[int, int] | None = None) -> Iterator[Batch]:
        """The batches from number `start` on, in the order that (seed, epoch) gives if any."""
        # A lone batch gains nothing by it, and may hold uncut arrays that must stay in step.
        order = (
            generator(*shuffle, 1).permutation(self.rows) if shuffle and self.count > 1 else None
        )
        parts = list(zip(self._arrays, self._groups, strict=True))
        for low in range(start * self.batch_size, self.rows, self.batch_size):
            high = min(low + self.batch_size, self.rows)
            if order is None:
                values = [array[low * k : high * k] if k else array for array, k in parts]
            else:
                rows = order[low:high]
                values = [_gather(array, rows, k) if k else array for array, k in parts]
            yield high - low, values


def _gather(array: Array, rows: Array, group: int) -> Array:
    if group > 1:
        rows = (rows[:, None] * group + np.arange(group)).ravel()
    # `take` is the faster, but would first copy the whole of an array that is not plain.
    return array.take(rows, 0) if array.flags.c_contiguous and array.flags.aligned else array[rows]


class GivenBatches:
    """Batches that the user cuts and orders: pairs (inputs, targets), or dicts of both by name."""

    description = "given batches"

    def __init__(self, step: Step, items: Iterable[Any]) -> None:
        self._inputs, self._targets, self._items = step.inputs, step.targets, items
        self.is_single_use = isinstance(items, Iterator)
        try:
            self.count: int | None = len(items)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            self.count = None

    def batches(self, start: int = 0, shuffle: tuple[int, int] | None = None) -> Iterator[Batch]:
        for item in islice(self._items, start, None):
            values = self._values(item)
            lead = next((i for i, param in enumerate(self._inputs) if param.ndim), None)
            yield 1 if lead is None else _length(values[lead], self._inputs[lead]), values

    def _values(self, item: Any) -> Sequence[Any]:
        is_pair = isinstance(item, list | tuple) and len(item) == 2
        if is_pair and (self._targets or item[1] is None):
            return flat_arguments(self._inputs, self._targets, *item)
        params = (*self._inputs, *self._targets)
        if self._targets and not isinstance(item, Mapping | list | tuple):
            raise InvalidTypeError(
                f"a batch is a pair (inputs, targets), not a {type(item).__name__}"
            )
        return in_order(item, params, "array")


def _length(value: Any, param: Var) -> int:
    try:
        return len(value)
    except TypeError:
        return len(np.atleast_1d(as_argument(value, param.tensor_type, str(param))))


Batches: TypeAlias = ArrayBatches | GivenBatches


def flat_arguments(
    input_params: Sequence[Var], target_params: Sequence[Var], inputs: Any, targets: Any
) -> tuple[Any, ...]:
    return (*in_order(inputs, input_params, "input"), *in_order(targets, target_params, "target"))


def as_batches(
    step: Step, inputs: Any, targets: Any, batch_size: int | None, usual: int
) -> Batches:
    """Arrays in batches of `batch_size`, by default `usual`; or `inputs` as batches already."""
    is_array = isinstance(inputs, Mapping) or hasattr(inputs, "shape")
    if targets is not None or is_array or (not step.targets and batch_size is not None):
        values = flat_arguments(step.inputs, step.targets, inputs, targets)
        return ArrayBatches((*step.inputs, *step.targets), values, batch_size, usual)
    if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes):
        raise InvalidTypeError(f"expected arrays or an iterable of batches, not {inputs!r:.80}")
    if batch_size is not None:
        raise InvalidValueError(
            "batch_size is for arrays, but without targets the inputs are taken as batches"
        )
    return GivenBatches(step, inputs)


def as_validation(step: Step, given: Any, batch_size: int | None) -> Batches:
    """A pair (inputs, targets) or an iterable of batches. A list is a pair if it holds arrays."""
    may_be_pair = isinstance(given, tuple) or (
        isinstance(given, list) and step.targets and any(hasattr(x, "shape") for x in given)
    )
    inputs, targets = given if may_be_pair and len(given) == 2 else (given, None)
    return as_batches(step, inputs, targets, None, batch_size or EVALUATION_ROWS)
