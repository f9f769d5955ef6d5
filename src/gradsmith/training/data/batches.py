"""Data sets as batches: arrays cut into rows, or any iterable of (inputs, targets)."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Self, TypeAlias

import numpy as np

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Array, Var
from gradsmith.ir.routine import Routine
from gradsmith.runtime.arrays import as_argument
from gradsmith.runtime.program import as_arguments
from gradsmith.training.data import fingerprints
from gradsmith.training.data.arguments import counted, in_order
from gradsmith.training.data.columns import Columns
from gradsmith.training.data.keys import LABELS, Untraced, by_key
from gradsmith.training.data.rows import axis_of_rows, joined, refuses_one_row
from gradsmith.training.engine.initial import generator
from gradsmith.training.settings import as_count
from gradsmith.training.step.routines import Step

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
        self,
        params: Sequence[Var],
        values: Sequence[Any],
        batch_size: int | None,
        usual: int,
        drop_last: bool = False,
    ) -> None:
        self._arrays = [
            np.asarray(x) if isinstance(x, np.ndarray) else as_argument(x, p.tensor_type, str(p))
            for p, x in zip(params, values, strict=True)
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
        short = self.rows % self.batch_size
        if isinstance(fixed, int) and (self.batch_size != fixed or (short and not drop_last)):
            raise ShapeError(
                f"{params[lead]} takes exactly {fixed} rows, so {self.rows} rows cannot come in "
                f"batches of {self.batch_size}",
                hint='give its first axis a name, such as "n", to take any number',
            )
        pairs = zip(params, self._arrays, strict=True)
        self._groups = [self._group(param, array, params[lead]) for param, array in pairs]
        if drop_last and short == self.rows:
            raise InvalidValueError(
                f"drop_last leaves nothing of {self.rows} rows in batches of {self.batch_size}"
            )
        self._used = self.rows - short if isinstance(fixed, int) else self.rows
        self._dropped = short if drop_last else 0
        self.count = -(-self._used // self.batch_size)
        self.description = f"{self.rows} rows in batches of {self.batch_size}"

    def for_training(self, train: Routine) -> Self:
        """These batches without a last one that is dropped, or that must join the one before."""
        cut = copy.copy(self)
        cut._used = self.rows - self._dropped
        cut.count, last = divmod(cut._used, self.batch_size)
        is_lone = last == 1 and cut.count and refuses_one_row(train, next(self.batches())[1])
        if last and not is_lone:
            cut.count += 1
        return cut

    def fingerprint(self) -> str:
        return fingerprints.of_arrays(self.rows, self._arrays)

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
        is_lone = self.count == 1 and self._used == self.rows
        order = generator(*shuffle, 1).permutation(self.rows) if shuffle and not is_lone else None
        parts = list(zip(self._arrays, self._groups, strict=True))
        for number in range(start, self.count):
            low = number * self.batch_size
            high = low + self.batch_size if number + 1 < self.count else self._used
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

    def __init__(self, reader: "DataReader", items: Iterable[Any], drop_last: bool) -> None:
        self._reader, self._items, self._drop_last = reader, items, drop_last
        self._inputs, self._params = reader.inputs, reader.params
        self._train: Routine | None = None
        self.is_single_use = isinstance(items, Iterator)
        try:
            self.count: int | None = len(items)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            self.count = None

    def for_training(self, train: Routine) -> Self:
        """These batches without a last one that is dropped, or that must join the one before."""
        cut = copy.copy(self)
        cut._train = train
        return cut

    def fingerprint(self) -> str:
        """As much as can be told without an extra pass. An iterator's first batch is read ahead."""
        items, some = self._items, []
        if isinstance(getattr(items, "dataset", None), Sized):
            with suppress(TypeError, NotImplementedError):  # `len` may refuse
                return fingerprints.of_loader(items)
        if isinstance(items, list | tuple):
            some = list(fingerprints.sample_of(items))
        elif self.is_single_use:
            some = list(islice(items, 1))
            self._items = chain(some, items)
        arrays = []
        for item in some:
            with suppress(Error):  # a bad batch is reported when its turn comes
                arrays += as_arguments(self._params, self._batch(item)[1])
        return fingerprints.of_batches(self.count, arrays)

    def batches(self, start: int = 0, shuffle: tuple[int, int] | None = None) -> Iterator[Batch]:
        batches: Iterator[Batch] = map(self._batch, self._items)
        if self._train is not None:
            if self._drop_last:
                batches = self._without_short_last(batches)
            batches = self._without_lone_rows(batches, self._train)
        return islice(batches, start, None)

    def _without_short_last(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        usual, short = 0, None
        for batch in batches:
            if short is not None:
                yield short
            usual = usual or batch[0]
            short = self._held(batch) if batch[0] < usual else None
            if short is None:
                yield batch

    def _without_lone_rows(self, batches: Iterator[Batch], train: Routine) -> Iterator[Batch]:
        """Only where `train` needs it, since each batch is then read one step early."""
        if (first := next(batches, None)) is None:
            return
        if first[0] < 2 or not refuses_one_row(train, first[1]):
            yield from chain([first], batches)
            return
        axes = [axis_of_rows(param.shape, self._inputs) for param in self._params]
        held = self._held(first)
        for batch in map(self._held, batches):
            if batch[0] != 1:
                yield held
                held = batch
                continue
            pairs = zip(held[1], batch[1], axes, strict=True)
            values = [joined(pair, axis) for *pair, axis in pairs]
            if any(value is None for value in values):
                message = "left out a batch of one row, which is too few for this model"
                warnings.warn(f"{message} and unlike the batch before in shape", stacklevel=1)
            else:
                held = held[0] + 1, values
        yield held

    def _held(self, batch: Batch) -> Batch:
        """A copy, since a loader may reuse its memory for the next batch."""
        return batch[0], [array.copy() for array in as_arguments(self._params, batch[1])]

    def _batch(self, item: Any) -> Batch:
        values = self._reader.item(item)
        lead = next((i for i, param in enumerate(self._inputs) if param.ndim), None)
        return 1 if lead is None else _length(values[lead], self._inputs[lead]), values


def _length(value: Any, param: Var) -> int:
    try:
        return len(value)
    except TypeError:
        return len(np.atleast_1d(as_argument(value, param.tensor_type, str(param))))


Batches: TypeAlias = ArrayBatches | GivenBatches


class DataReader:
    """What users give as data, as the arguments of `step`: its inputs and then its targets."""

    def __init__(self, step: Step, columns: Columns, untraced: Untraced = None) -> None:
        self.inputs, self.targets, self.columns = step.inputs, step.targets, columns
        self.params, self._untraced = (*step.inputs, *step.targets), untraced
        # With a backbone that computes its loss, the labels are among its inputs.
        self._labels = step.unlabelled.labels if step.unlabelled else step.targets

    def arguments(self, inputs: Any, targets: Any) -> Sequence[Any]:
        is_none = targets is None or (isinstance(targets, list | tuple) and not targets)
        if is_none and isinstance(inputs, Mapping):
            given = by_key(inputs, self.params, "array", self._untraced, self._labels)
        else:
            labels = self.targets if is_none else self._labels
            others = [param for param in self.params if param not in labels]
            found = *self._in_order(inputs, others), *in_order(targets, labels, "target")
            by_param = dict(zip((*others, *labels), found, strict=True))
            given = [by_param[param] for param in self.params]
        return self.columns.read(self.params, given)

    def _in_order(self, inputs: Any, params: Sequence[Var]) -> Sequence[Any]:
        if not isinstance(inputs, Mapping):
            return in_order(inputs, params, "input")
        spare = (*LABELS, *(label.name_hint for label in self._labels))
        return by_key(inputs, params, "input", self._untraced, spare=spare)

    def for_predicting(self, given: Sequence[Any], params: Sequence[Var]) -> Sequence[Any]:
        """The values of `params` in the arguments of `predict`."""
        if len(given) == 1:
            return self._in_order(given[0], params)
        return counted(given, params, "input")

    def item(self, item: Any) -> Sequence[Any]:
        """The arguments in one of the user's own batches."""
        is_pair = isinstance(item, list | tuple) and len(item) == 2
        if is_pair and (self.targets or item[1] is None or isinstance(item[0], Mapping)):
            return self.arguments(*item)
        if isinstance(item, Mapping):
            return self.arguments(item, None)
        if self.targets and not isinstance(item, list | tuple):
            raise InvalidTypeError(
                f"a batch is a pair (inputs, targets), not a {type(item).__name__}"
            )
        return self.columns.read(self.params, in_order(item, self.params, "array"))

    def batches(
        self, inputs: Any, targets: Any, batch_size: int | None, usual: int, drop_last: bool = False
    ) -> Batches:
        """Arrays in batches of `batch_size`, by default `usual`; or `inputs` as batches already."""
        is_array = isinstance(inputs, Mapping) or hasattr(inputs, "shape")
        if targets is not None or is_array or (not self.targets and batch_size is not None):
            values = self.arguments(inputs, targets)
            return ArrayBatches(self.params, values, batch_size, usual, drop_last)
        if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes):
            raise InvalidTypeError(f"expected arrays or an iterable of batches, not {inputs!r:.80}")
        if batch_size is not None:
            raise InvalidValueError(
                "batch_size is for arrays, but without targets the inputs are taken as batches"
            )
        return GivenBatches(self, inputs, drop_last)

    def validation(self, given: Any, batch_size: int | None) -> Batches:
        """A pair (inputs, targets) or an iterable of batches. A list of arrays is a pair."""
        may_be_pair = isinstance(given, tuple) or (
            isinstance(given, list) and self.targets and any(hasattr(x, "shape") for x in given)
        )
        inputs, targets = given if may_be_pair and len(given) == 2 else (given, None)
        return self.batches(inputs, targets, None, batch_size or EVALUATION_ROWS)
