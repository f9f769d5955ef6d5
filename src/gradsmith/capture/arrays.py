"""NumPy arrays among a step's arguments and results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from gradsmith.frontends.torch.failures import USE_BACKEND
from gradsmith.frontends.torch.tensors import dtype_of
from gradsmith.ir.dtypes import numpy_dtype


class TracedArray:
    """An array on its way to a tensor, or from one. NumPy cannot compute with it."""

    def __init__(self, tensor: torch.Tensor, refuse: Callable[[str, str], NoReturn]) -> None:
        self.tensor, self._refuse = tensor, refuse
        self.dtype = numpy_dtype(dtype_of(tensor.dtype))
        self.shape, self.ndim = tuple(tensor.shape), tensor.ndim

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance."""
        return np.ndarray

    def astype(self, dtype: Any, copy: bool = True) -> TracedArray:
        return TracedArray(self.tensor.to(getattr(torch, np.dtype(dtype).name)), self._refuse)

    def __len__(self) -> int:
        return len(self.tensor)

    def _computed(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse(
            "it computes with NumPy on an array that differs from call to call",
            f"make it a tensor first, with torch.as_tensor; for NumPy or SciPy, {USE_BACKEND}",
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._computed()


_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_USES = (
    "array", "array_ufunc", "array_function", "getitem", "setitem", "iter", "bool", "float", "int",
    "repr", "neg", "invert", "lt", "le", "gt", "ge", "eq", "ne",
)  # fmt: skip
for _name in (*_USES, *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
    setattr(TracedArray, f"__{_name}__", TracedArray._computed)
