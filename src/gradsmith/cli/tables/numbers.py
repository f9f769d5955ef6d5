"""A table's cells as numbers, whether it is written with decimal points or decimal commas."""

from collections.abc import Sequence

import numpy as np

from gradsmith.cli.tables.reader import Table
from gradsmith.errors import InvalidValueError
from gradsmith.ir import Array

_ASCII = "0123456789+-.,"
_FULL_WIDTH = "".join(chr(ord(each) + 0xFEE0) for each in _ASCII)  # as East Asian keyboards type
_SPACES = r"\s\x{a0}\x{202f}\x{2009}"  # in RE2's syntax, which is DuckDB's


def _written_with(decimal: str, thousands: str) -> str:
    """SQL for the number in `CELL`, or else null. Digits are grouped by threes or not at all."""
    group = rf"[{thousands}{_SPACES}\x{{27}}\x{{2019}}]"
    whole = rf"[1-9]\d?\d?({group}\d\d\d)+|\d*"
    number = rf"[{_SPACES}]*([-+\x{{2212}}]?({whole})([{decimal}]\d*)?(e[-+]?\d+)?|true|false)"
    text = f"translate(lower(CELL::VARCHAR), '{_FULL_WIDTH}', '{_ASCII}')"
    # Accounts write a negative number as (1.5) or as 1.5-.
    text = rf"regexp_replace({text}, '^\s*(?:\((.*\d)\)|(.*\d)-)\s*$', '-\1\2')"
    bare = f"translate(regexp_replace({text}, '{group}', '', 'g'), '{decimal}\u2212', '.-')"
    return (
        f"CASE WHEN regexp_full_match({text}, '{number}[{_SPACES}]*') THEN "
        f"CASE {bare} WHEN 'true' THEN 1 WHEN 'false' THEN 0 "
        f"ELSE TRY_CAST({bare} AS DOUBLE) END END"
    )


_PLAIN = "TRY_CAST(CELL AS DOUBLE)"
_POINTS, _COMMAS = _written_with(".", ","), _written_with(",", ".")


def read_numbers(table: Table, places: Sequence[int]) -> Array:
    """Those columns as a matrix of finite float64. All their cells must follow one convention."""
    # Semicolons part the cells where commas part the decimals, and there 1.234 may be a thousand.
    if table.delimiter != ";" and np.isfinite(plain := _parsed(table, places, _PLAIN)).all():
        return plain
    points, commas = (_parsed(table, places, each) for each in (_POINTS, _COMMAS))
    faults = [~np.isfinite(each) for each in (points, commas)]
    if not any(each.any() for each in faults) and (differ := points != commas).any():
        row, column = np.argwhere(differ)[0]
        fault = f"could be {points[row, column]:g} or {commas[row, column]:g}"
        hint = "save the table with commas between cells and no separators of thousands"
        raise table.error(row, places[column], fault, hint)
    better = int(faults[1].sum() < faults[0].sum())
    if faults[better].any():
        row, column = np.argwhere(faults[better])[0]
        fault = "is not a finite number"
        if not faults[1 - better][row, column]:
            mark = "comma" if better else "point"
            fault = f"is not written like the other numbers, with a decimal {mark}"
        raise table.error(row, places[column], fault)
    return (points, commas)[better]


def _parsed(table: Table, places: Sequence[int], form: str) -> Array:
    """The cells by the SQL in `form`, with NaN where that gives nothing."""
    cells = (form.replace("CELL", f"c{place}") for place in places)
    columns = ", ".join(f"coalesce({cell}, 'nan'::DOUBLE) AS v{n}" for n, cell in enumerate(cells))
    numbers = np.column_stack(list(table.select(columns).fetchnumpy().values()))
    if not len(numbers):
        raise InvalidValueError(f"{table.path} has no rows of data")
    return numbers
