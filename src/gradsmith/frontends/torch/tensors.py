"""PyTorch's dtypes and data as ours."""

import numpy as np
import torch

from gradsmith.errors import UnsupportedError
from gradsmith.ir import Array, Expr, const
from gradsmith.ir.dtypes import DTYPES, numpy_dtype
from gradsmith.ops.primitives.views import broadcast_to, iota, reshape


def dtype_of(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise UnsupportedError(f"the dtype {name} is not supported")
    return name


def require_real(value: object) -> None:
    if isinstance(value, torch.Tensor) and value.dtype.is_complex:
        raise UnsupportedError(
            "a complex tensor can only be an intermediate value of compiled code",
            hint="take torch.view_as_real of it, or its abs(), real or imag",
        )


def view_of(tensor: torch.Tensor) -> Array:
    """The data of `tensor`, shared with it where that is possible."""
    dtype = dtype_of(tensor.dtype)
    if tensor.is_meta or tensor.layout != torch.strided:
        raise UnsupportedError("a sparse tensor, or one on the meta device, cannot be imported")
    data = tensor.detach().cpu()
    data = data.view(torch.int16) if dtype == "bfloat16" else data
    # Unlike .numpy(), DLPack does not mark the tensor's storage as fixed in size.
    return np.from_dlpack(data).view(numpy_dtype(dtype))


def constant(tensor: torch.Tensor) -> Expr:
    """`tensor` in the graph. Position ids and uniform fills stay formulas, which take no memory.

    A complex tensor becomes (real, imaginary) pairs.
    """
    data = view_of(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
    if data.size > 1 and np.all(data == data.flat[0]):
        return broadcast_to(const(data.flat[0]), data.shape)
    if data.size > 1 and data.dtype == np.int64 and np.all(data.ravel() == np.arange(data.size)):
        return reshape(iota(data.size), data.shape)
    return const(data)
