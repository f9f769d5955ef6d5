"""A run's metrics on the disk: as a table, or for TensorBoard."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.files import FileError, PathLike, as_path, make_folder, reading, replacing, writable

_FIRST_COLUMNS = ["epoch", "step", "lr"]


class CsvLog:
    """A row for each epoch, after those of earlier runs. The file is whole at every moment."""

    def __init__(self, path: Path) -> None:
        self._path = path
        writable(path)
        self._read()

    def _read(self) -> tuple[list[str], list[dict[str, Any]]]:
        if not self._path.exists():
            return _FIRST_COLUMNS, []
        with reading(self._path), self._path.open(encoding="utf-8-sig", newline="") as file:
            try:
                table = csv.DictReader(file)
                columns, rows = list(table.fieldnames or _FIRST_COLUMNS), list(table)
            except (csv.Error, UnicodeError):
                columns, rows = [], []
        if columns[: len(_FIRST_COLUMNS)] != _FIRST_COLUMNS or any(None in row for row in rows):
            raise FileError(f"{self._path} exists, and is not a log of fit", hint="name another")
        return columns, rows

    def batch(self, step: int, lr: float, loss: float) -> None:
        pass

    def epoch(self, epoch: int, step: int, lr: float, record: Mapping[str, float]) -> None:
        columns, rows = self._read()
        rows.append({**record, "epoch": epoch, "step": step, "lr": lr})
        with replacing(self._path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, list(dict.fromkeys([*columns, *record])))
            table.writeheader()
            table.writerows(rows)

    def close(self) -> None:
        pass


class TensorBoardLog:
    """The loss and the rate of each batch, and the metrics of each epoch, by the step."""

    def __init__(self, folder: Path) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise UnsupportedError(
                "logging for TensorBoard needs tensorboardX",
                hint="pip install 'gradsmith[tensorboard]', or name a .csv file",
            ) from None
        # It would take a relative path with a colon for the address of a store.
        self._writer = SummaryWriter(str(make_folder(folder).resolve()))

    def batch(self, step: int, lr: float, loss: float) -> None:
        self._writer.add_scalar("batch/loss", loss, step)
        self._writer.add_scalar("batch/lr", lr, step)

    def epoch(self, epoch: int, step: int, lr: float, record: Mapping[str, float]) -> None:
        for name, value in record.items():
            self._writer.add_scalar(f"epoch/{name}", value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


Log = CsvLog | TensorBoardLog


def log_paths(given: PathLike | Iterable[PathLike] | None) -> list[Path]:
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [as_path(each) for each in (given if several else [given])]  # type: ignore[union-attr]


def open_log(path: Path) -> Log:
    return CsvLog(path) if path.suffix.lower() == ".csv" else TensorBoardLog(path)
