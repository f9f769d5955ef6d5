"""What a checkpoint says of its run besides the position, which the arrays alone do not tell."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gradsmith.training import schedule_types
from gradsmith.training.schedule_types import Sampled, Schedule


@dataclass(frozen=True)
class Notes:
    schedule: Schedule | Sampled | None = None  # None is a constant rate
    lora_alpha: float | None = None
    columns: dict[str, list[str]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"schedule": schedule_types.to_json(self.schedule)}

    @staticmethod
    def from_json(data: Any) -> Notes:
        """The inverse of `to_json`. Raises ValueError or TypeError on anything else."""
        match data:
            case {
                "schedule": schedule,
                "lora_alpha": float() | None as alpha,
                "columns": dict(columns),
            } if all(map(_is_names, columns.values())):
                return Notes(schedule_types.from_json(schedule), alpha, columns)
        raise ValueError("malformed notes")


def _is_names(data: Any) -> bool:
    return isinstance(data, list) and all(isinstance(name, str) for name in data)
