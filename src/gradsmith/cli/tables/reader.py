"""Opening a CSV or Parquet file with DuckDB, and finding its header."""

import glob
import re
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.files import reading
from gradsmith.names import listed, suggestion

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that spreadsheets save
_MOST_TITLE_ROWS = 100
_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,\s']*(e[-+]?\d+)?|true|false", re.IGNORECASE)
# Every cell is text, and the header a row like any other, so that DuckDB guesses only the dialect.
_CSV = (
    "$path, header = false, all_varchar = true, comment = '', sample_size = -1, null_padding = {}"
)


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Table(NamedTuple):
    path: Path
    database: Any  # its table `cells` has the columns c0, c1 and so on
    names: Sequence[str]  # of each column, empty if it has none
    rows: str = "true"  # the condition on `cells` that picks the rows of data
    header: int = -1  # its rowid
    delimiter: str = ""

    @property
    def named(self) -> list[str]:
        return [name for name in self.names if name]

    def _matches(self, name: str) -> list[int]:
        exact = [place for place, each in enumerate(self.names) if each and each == name]
        plain = _plain(name)
        return exact or [n for n, each in enumerate(self.names) if each and _plain(each) == plain]

    def has(self, name: str) -> bool:
        return bool(self._matches(name))

    def place(self, name: str) -> int:
        """The column of that name, or else of that name in another case or spacing."""
        found = self._matches(name)
        if not found:
            raise InvalidValueError(
                f"{self.path} has no column {name}", hint=suggestion(name, self.named)
            )
        if len(found) > 1:
            raise InvalidValueError(f"{self.path} has {len(found)} columns named {name}")
        return found[0]

    def others(self, taken: Set[int]) -> list[int]:
        """The named columns that are not `taken`."""
        return [self.place(x) for n, x in enumerate(self.names) if x and n not in taken]

    def select(self, columns: str, rest: str = "") -> Any:
        return self.database.sql(f"SELECT {columns} FROM cells WHERE {self.rows} {rest}")

    def error(self, row: int, place: int, fault: str, hint: str | None = None) -> InvalidValueError:
        """For a cell, by its `row` among the rows of data."""
        rowid, text = self.select(f"rowid, c{place}::VARCHAR", f"LIMIT 1 OFFSET {row}").fetchall()[
            0
        ]
        column = self.names[place] or f"number {place + 1}"
        below = " below the header" * (self.header >= 0)
        what = f"{text.strip()!r:.60} {fault}" if text and text.strip() else "the cell is empty"
        return InvalidValueError(
            f"{self.path}, row {rowid - self.header}{below}, column {column}: {what}", hint=hint
        )


@contextmanager
def open_table(path: Path, expected: Set[str]) -> Iterator[Table]:
    """`expected` names some columns, by which the header is told from any titles above it."""
    try:
        import charset_normalizer
        import duckdb
    except ImportError:
        raise UnsupportedError(
            f"reading {path} needs DuckDB", hint="pip install 'gradsmith[tables]'"
        ) from None
    with reading(path), tempfile.TemporaryDirectory() as folder:
        settings: Any = {"temp_directory": folder, "autoinstall_known_extensions": False}
        try:
            with duckdb.connect(config=settings) as database:
                database.execute("SET enable_progress_bar = false")
                if path.suffix.lower() == ".parquet":
                    yield _parquet(path, database)
                    return
                text = charset_normalizer.from_path(
                    path, cp_isolation=_ENCODINGS, threshold=1
                ).best()
                if text is None:
                    raise InvalidValueError(f"{path} is not text", hint="save it as CSV in UTF-8")
                copy = Path(folder, "table.csv")
                copy.write_bytes(re.sub(r"\r\n?", "\n", str(text)).encode())
                yield _csv(path, database, copy, {_plain(name) for name in expected})
        except duckdb.Error as error:
            lines = str(error).replace(str(Path(folder, "table.csv")), str(path)).splitlines()
            raise InvalidValueError(f"cannot read {path}: {' '.join(lines[:2]):.300}") from None


def _load(database: Any, source: str, path: Path) -> list[str]:
    """Fill the table `cells`, and give the names that its columns had in `source`."""
    values = {"path": glob.escape(str(path.absolute()))}
    names = [row[0] for row in database.execute(f"DESCRIBE FROM {source}", values).fetchall()]
    columns = ", ".join(f"c{place}" for place in range(len(names)))
    database.execute(f"CREATE OR REPLACE TABLE cells AS FROM {source} AS t({columns})", values)
    return names


def _parquet(path: Path, database: Any) -> Table:
    names = _load(database, "read_parquet($path, hive_partitioning = false)", path)
    # pandas stores an index that has no name as such a column.
    return Table(path, database, [re.sub(r"^__index_level_\d+__$", "", name) for name in names])


def _csv(path: Path, database: Any, copy: Path, expected: Set[str]) -> Table:
    # Unless it may pad them, DuckDB takes a file with rows of unequal length for one column.
    for options in map(_CSV.format, ("false", "true")):
        _load(database, f"read_csv({options}, hive_partitioning = false)", copy)
        first = database.sql(f"FROM cells LIMIT {_MOST_TITLE_ROWS}").fetchall()
        rows = [[(cell or "").strip() for cell in row] for row in first]
        table = None
        if (header := _header(rows, expected)) is None:
            continue
        names = rows[header]
        sniffed = database.execute(
            f"SELECT Delimiter FROM sniff_csv({options})", {"path": str(copy)}
        )
        table = Table(path, database, names, f"rowid > {header}", header, sniffed.fetchall()[0][0])
        if len(names) > 1 or expected & set(map(_plain, names)):
            break
    if table is None:
        raise InvalidValueError(
            f"{path} has no header that fits its rows" if rows else f"{path} is empty",
            hint="give it a first row with a name for every column",
        )
    return _without_blanks(table)


def _header(rows: Sequence[Sequence[str]], expected: Set[str]) -> int | None:
    """Of the rows above the data, the first with the most `expected` names, or else cells."""
    best, header = (0, 0), None
    for number, row in enumerate(rows):
        cells = [cell for cell in row if cell]
        numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
        names = {_plain(cell) for cell in cells} & expected
        # Numbers may name columns, as they do by default in pandas, but data is no header.
        is_counted = len(cells) > 1 and cells == [str(n) for n in range(len(cells))]
        is_header = not numbers or names - set(numbers) or len(names) == len(cells) or is_counted
        if is_header and (len(names), len(cells)) > best:
            best, header = (len(names), len(cells)), number
        if 2 * len(numbers) > len(row) or (numbers and best[0]):
            break
    return header


def _without_blanks(table: Table) -> Table:
    """Leave out empty rows, and refuse values that have no column."""
    filled = [f"trim(coalesce(c{place}, '')) != ''" for place in range(len(table.names))]
    if len(filled) == 1:  # then an empty row is a missing value, except at the end
        keep = f"rowid <= (SELECT max(rowid) FROM cells WHERE {filled[0]})"
    else:
        keep = " OR ".join(filled)
    table = table._replace(rows=f"{table.rows} AND ({keep})")
    # A first column with no name is the index that pandas and R write.
    for place in (place for place, name in enumerate(table.names) if place and not name):
        flags = table.select(f"{filled[place]} AS flag").fetchnumpy()["flag"]
        if flags.any():
            hint = f"the header names only {listed(table.named)}"
            raise table.error(flags.argmax(), place, "is in a column with no name", hint)
    return table
