"""The mesh of ranks that a step is spread over."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ops.collectives import mesh_axes


@dataclass(frozen=True)
class ParallelConfig:
    """`data_parallel` x `model_parallel` ranks; rank = data index * model_parallel + model index.

    `shard` maps names or glob patterns of parameters to a "mp" or None for each axis, as in
    `{"*.up.weight": ("mp", None)}`. A parameter follows the first pattern that it matches.
    """

    data_parallel: int = 1
    model_parallel: int = 1
    shard: Mapping[str, Sequence[str | None]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("data_parallel", "model_parallel"):
            value = getattr(self, name)
            if not hasattr(value, "__index__"):
                raise InvalidTypeError(f"{name} must be an integer, not {value!r:.80}")
            if value < 1:
                raise InvalidValueError(f"{name} must be at least 1, not {value}")
            object.__setattr__(self, name, operator.index(value))
        if not isinstance(self.shard, Mapping):
            raise InvalidTypeError(f"shard maps patterns to axes, and cannot be {self.shard!r:.80}")
        patterns = {pattern: mesh_axes(axes) for pattern, axes in self.shard.items()}
        for pattern, axes in patterns.items():
            if "dp" in axes:
                raise InvalidValueError(f'{pattern!r}: parameters are split over "mp", not "dp"')
        object.__setattr__(self, "shard", patterns)

    @property
    def ranks(self) -> int:
        return self.data_parallel * self.model_parallel


def as_mesh(value: object) -> ParallelConfig | None:
    if value is not None and not isinstance(value, ParallelConfig):
        raise InvalidTypeError(f"parallel_config must be a gs.ParallelConfig, not {value!r:.80}")
    return value
