"""pandas data as arrays, with a DataFrame's columns matched by name."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Array, Var
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.names import listed
from gradsmith.runtime.arrays import as_argument


@dataclass
class Columns:
    """For each argument by name, the columns of the first DataFrame that was given for it."""

    names: dict[str, list[str]] = field(default_factory=dict)

    def read(self, params: Sequence[Var], values: Sequence[Any]) -> Sequence[Any]:
        """`values`, with an array in place of each DataFrame and Series."""
        pandas = sys.modules.get("pandas")
        if pandas is None or all(type(value) is np.ndarray for value in values):
            return values
        arrays = list(values)
        for index, (param, value) in enumerate(zip(params, values, strict=True)):
            if isinstance(value, pandas.DataFrame):
                arrays[index] = self._table(param, value)
            elif isinstance(value, pandas.Series):
                arrays[index] = _column(param, value, str(param))
        return arrays

    def _table(self, param: Var, frame: Any) -> Array:
        given = [str(label) for label in frame.columns]
        wanted = self.names.get(param.name_hint, given)
        order = _places(param, wanted, given)
        if param.ndim != 2 or (isinstance(param.shape[1], int) and param.shape[1] != len(given)):
            raise ShapeError(
                f"{param} must have the shape {param.shape}, but its DataFrame has {frame.shape}"
            )
        table = np.empty(frame.shape, numpy_dtype(param.dtype))
        columns = [column for _, column in frame.items()]
        for index, place in enumerate(order):
            label = f"the column {given[place]!r} of {param}"
            table[:, index] = _column(param, columns[place], label)
        # An axis of any size is a sequence, whose columns are places and not features.
        if isinstance(param.shape[1], int):
            self.names[param.name_hint] = wanted
        return table


def _places(param: Var, wanted: Sequence[str], given: Sequence[str]) -> Sequence[int]:
    """Where each of the `wanted` columns is among the `given`."""
    if wanted == given:
        return range(len(given))
    places = {name: place for place, name in enumerate(given)}
    if missing := [name for name in wanted if name not in places]:
        fault = f"lacks {listed(missing)}"
    elif extra := sorted(places.keys() - set(wanted)):
        fault = f"also has {listed(extra)}"
    elif not len(wanted) == len(given) == len(places):
        fault = "cannot be matched to them, since a name is repeated"
    else:
        return [places[name] for name in wanted]
    raise InvalidValueError(
        f"{param} has the columns {listed(wanted)}, but this DataFrame {fault}",
        hint="select or rename its columns, or pass .to_numpy() to take them by position",
    )


def _column(param: Var, series: Any, label: str) -> Array:
    if (missing := series.isna().to_numpy()).any():
        raise InvalidValueError(
            f"{label} has a missing value in the row {series.index[missing.argmax()]}",
            hint="use fillna or dropna",
        )
    values = series.to_numpy()
    if values.dtype == object:  # nullable and categorical columns, perhaps
        values = series.tolist()
    return as_argument(values, param.tensor_type, label)
