"""Ranking a run's epochs by one of its metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gradsmith.errors import InvalidValueError
from gradsmith.names import suggestion

Record: TypeAlias = Mapping[str, float]


@dataclass(frozen=True)
class Monitor:
    """`name` is by default the validation loss or, without one, the loss."""

    name: str | None
    sign: int  # 1 if less is better, or else -1

    @staticmethod
    def of(name: str | None, mode: str | None, validates: bool) -> "Monitor":
        if not isinstance(name, str | None) or mode not in (None, "min", "max"):
            raise InvalidValueError(
                f'monitor names a metric and mode is "min" or "max", not {name!r} and {mode!r}'
            )
        if name is not None and name.startswith("val_") and not validates:
            raise InvalidValueError(f"monitor={name!r} needs validation data")
        known = {"loss": "min", "accuracy": "max"}
        mode = mode or known.get((name or "loss").removeprefix("val_"))
        if mode is None:
            raise InvalidValueError(
                f"is a higher {name} better, or a lower one?", hint='pass mode="max" or mode="min"'
            )
        return Monitor(name, 1 if mode == "min" else -1)

    def require_in(self, record: Record) -> None:
        if self.name is not None and self.name not in record:
            raise InvalidValueError(
                f"monitor={self.name!r} is none of the run's metrics",
                hint=suggestion(self.name, record),
            )

    def cost(self, record: Record) -> float:
        name = self.name or ("val_loss" if "val_loss" in record else "loss")
        value = record.get(name, math.nan)
        return math.inf if math.isnan(value) else self.sign * value

    def best(self, records: Sequence[Record]) -> int:
        """The first of the best epochs, counted from 1."""
        return 1 + min(range(len(records)), key=lambda index: self.cost(records[index]))
