"""How far `fit` has come, which is all that it needs to carry on exactly."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from gradsmith.files import json_safe


@dataclass
class Position:
    epoch: int = 0  # epochs finished in the trainer's life, which picks the shuffle
    batch: int = 0  # batches finished in the present epoch
    rows: int = 0  # their rows, and their losses weighted by rows
    loss_sum: float = 0.0
    batching: str = ""  # how the present epoch's batches were cut
    data: str = ""  # the open run's data set: its fingerprint, or as much as is known of that
    records: list[dict[str, float]] = field(default_factory=list)  # the open run's epochs

    def restart_epoch(self) -> None:
        self.batch, self.rows, self.loss_sum = 0, 0, 0.0

    @property
    def mean_loss(self) -> float:
        return self.loss_sum / self.rows if self.rows else math.nan

    def to_json(self) -> dict[str, Any]:
        return dict(json_safe(asdict(self)))

    @staticmethod
    def from_json(data: Any) -> Position:
        """The inverse of `to_json`. Raises ValueError on anything else."""
        match data:
            case {
                "epoch": int(epoch),
                "batch": int(batch),
                "rows": int(rows),
                "loss_sum": loss_sum,
                "batching": str(batching),
                "data": str(fingerprint),
                "records": list(records),
            } if all(0 <= count < 1 << 62 for count in (epoch, batch, rows)):
                records = [_record(each) for each in records]
                total = _number(loss_sum)
                return Position(epoch, batch, rows, total, batching, fingerprint, records)
        raise ValueError("malformed position")


def _number(value: Any) -> float:
    if not isinstance(value, float | None):
        raise ValueError("malformed number")
    return math.nan if value is None else value


def _record(data: Any) -> dict[str, float]:
    if not isinstance(data, dict) or "loss" not in data:
        raise ValueError("malformed record")
    return {key: _number(value) for key, value in data.items()}
