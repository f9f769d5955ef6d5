"""gs.jit: an ordinary PyTorch training step, captured whole and compiled into one native call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

from gradsmith.frontends.extras import require_extra

if TYPE_CHECKING:
    from gradsmith.capture.function import Jitted
    from gradsmith.distributed.config import ParallelConfig

__all__ = ["jit"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Options(TypedDict, total=False):
    dynamic: Mapping[str, Mapping[int, str | None]] | None
    precision: str
    memory_limit: int | None
    parallel_config: ParallelConfig | None
    quantize: str | None


@overload
def jit(function: Callable[_P, _R], /, **options: Unpack[_Options]) -> Jitted[_P, _R]: ...
@overload
def jit(**options: Unpack[_Options]) -> Callable[[Callable[_P, _R]], Jitted[_P, _R]]: ...
def jit(
    function: Any = None,
    /,
    *,
    dynamic: Mapping[str, Mapping[int, str | None]] | None = None,
    precision: str = "float32",
    memory_limit: int | None = None,
    parallel_config: ParallelConfig | None = None,
    quantize: str | None = None,
) -> Any:
    """Compile a function of PyTorch code: its models, losses, gradients and optimizers.

    Deleting the decorator changes only the speed, rounding, and which random numbers are drawn.
    Where that cannot hold, the call raises an error that names the line.

    dynamic: `{"ids": {1: "seq"}}` makes an axis of an argument symbolic from the first call, and
        None in place of a name fixes it. Axis 0 is symbolic anyway, and any other once it changes.
    precision: "bfloat16" rounds the operands of matrix products.
    memory_limit: the bytes that a step must fit in, by recomputing activations if need be.
    parallel_config: data ranks, each of which calls the function with its rows of the batch.
    quantize: "int8" or "int4" computes with quantized copies of the frozen weights.
    """
    options: _Options = {
        "dynamic": dynamic,
        "precision": precision,
        "memory_limit": memory_limit,
        "parallel_config": parallel_config,
        "quantize": quantize,
    }
    if function is None:
        return partial(jit, **options)
    require_extra("torch", "PyTorch")
    from gradsmith.capture.function import Jitted

    return Jitted(function, **options)
