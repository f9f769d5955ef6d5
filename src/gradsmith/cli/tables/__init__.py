"""CSV and Parquet files as a model's arguments, with their columns matched by name."""

import math
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from gradsmith.cli.tables.numbers import read_numbers
from gradsmith.cli.tables.reader import TABLE_SUFFIXES, Table, open_table
from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Array, Var
from gradsmith.ir.dtypes import is_float, numpy_dtype
from gradsmith.names import listed

_EXACT = 2**53  # the numbers pass through float64, which holds every integer below this


def is_table(paths: Sequence[Path]) -> bool:
    found = any(path.suffix.lower() in TABLE_SUFFIXES for path in paths)
    if found and len(paths) > 1:
        raise InvalidValueError(
            f"a table must be the only data file, but got {listed(paths)}",
            hint="put all the rows and columns in one",
        )
    return found


def read_table(
    path: Path,
    inputs: Sequence[Var],
    targets: Sequence[Var],
    input_keys: Sequence[str],
    target_keys: Sequence[str],
    known: dict[str, list[str]],
) -> tuple[list[Array], list[Array]]:
    """The arrays for `inputs` and `targets`. The keys are what --input and --target name.

    `known` has the columns that each argument was trained on, and gets those that it lacks.
    """
    params = [*inputs, *targets]
    expected = {name for param in params for name in known.get(param.name_hint, ())}
    expected |= {part for key in (*input_keys, *target_keys) for part in (key, *key.split(","))}
    with open_table(path, expected) as table:
        if not targets:  # then the keys only keep their columns, if there are such, from the inputs
            target_keys = [x for key in target_keys for x in (key, *key.split(",")) if table.has(x)]
        chosen = _chosen(table, inputs, input_keys, known, "input")
        chosen |= _chosen(table, targets, target_keys, known, "target")
        if missing := [param for param in targets if param not in chosen]:
            raise InvalidValueError(
                f"cannot tell which column of {path} is {listed(missing)}",
                hint=f"name it with --target; the columns are {listed(table.named, 12)}",
            )
        if missing := [param for param in inputs if param not in chosen]:
            if len(missing) > 1:
                raise InvalidValueError(
                    f"cannot tell which columns of {path} are {listed(missing)}",
                    hint="give --input once for each, with its columns between commas",
                )
            taken = {place for each in chosen.values() for place in each}
            taken |= {place for key in target_keys for place in _places(table, key)}
            chosen[missing[0]] = table.others(taken)
        shapes = [_row_shape(table, param, chosen[param]) for param in params]
        numbers = read_numbers(table, [place for param in params for place in chosen[param]])
        ends = list(accumulate(len(chosen[param]) for param in params))
        arrays = [
            _converted(table, chosen[param], block, param.dtype).reshape(-1, *shape)
            for param, shape, block in zip(params, shapes, np.hsplit(numbers, ends), strict=False)
        ]
        for param in params:
            known[param.name_hint] = [table.names[place] for place in chosen[param]]
    return arrays[: len(inputs)], arrays[len(inputs) :]


def _chosen(
    table: Table,
    params: Sequence[Var],
    keys: Sequence[str],
    known: dict[str, list[str]],
    what: str,
) -> dict[Var, list[int]]:
    """The columns that `keys` name, or else that a parameter was trained on or is named after."""
    given = [_places(table, key) for key in keys]
    if len(params) == 1 and keys:
        given = [[place for each in given for place in each]]
    if params and keys and len(given) != len(params):
        raise InvalidValueError(f"give --{what} once for each of: {listed(params)}")
    chosen = dict(zip(params, given, strict=False))
    for param in params:
        trained = known.get(param.name_hint)
        if param in chosen:
            # Naming the same columns in another order must not permute the features.
            if trained and all(map(table.has, trained)):
                places = [table.place(name) for name in trained]
                chosen[param] = places if set(places) == set(chosen[param]) else chosen[param]
        elif trained:
            if absent := [name for name in trained if not table.has(name)]:
                raise InvalidValueError(
                    f"{table.path} lacks {listed(absent)}, which {param} was trained on",
                    hint=f"its columns are {listed(table.named, 12)}; --{what} chooses others",
                )
            chosen[param] = [table.place(name) for name in trained]
        elif table.has(param.name_hint) and param.shape[1:] in ((), (1,)):
            chosen[param] = [table.place(param.name_hint)]
    return chosen


def _places(table: Table, key: str) -> list[int]:
    return [table.place(name) for name in ([key] if table.has(key) else key.split(","))]


def _row_shape(table: Table, param: Var, places: Sequence[int]) -> list[int]:
    """The shape of one row of `param`. At most one of its axes may be of any size."""
    sizes = param.shape[1:]
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    free = sum(not isinstance(size, int) for size in sizes)
    if not param.ndim or not fixed or free > 1:
        raise ShapeError(
            f"{param} has the shape {param.shape}, which a table cannot fill", hint="use .npz"
        )
    if not places or (len(places) % fixed if free else len(places) != fixed):
        names = listed((table.names[place] for place in places), 12)
        raise ShapeError(
            f"{param} takes {'a multiple of ' * free}{fixed} columns, "
            f"but {table.path} gives it {len(places)}: {names}",
            hint="choose them with --input and --target",
        )
    return [size if isinstance(size, int) else len(places) // fixed for size in sizes]


def _converted(table: Table, places: Sequence[int], numbers: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        values = numbers.astype(numpy_dtype(dtype), order="C")
    fits = np.isfinite(values) if is_float(dtype) else (values == numbers) & (abs(numbers) < _EXACT)
    if not fits.all():
        row, column = np.argwhere(~fits)[0]
        raise table.error(row, places[column], f"cannot be taken as {dtype}")
    return values
