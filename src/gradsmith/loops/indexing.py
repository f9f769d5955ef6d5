"""Moving between an index on several axes and a flat, row-major offset."""

from collections.abc import Sequence

from gradsmith.ir.dims import Dim


def linearize(at: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for index, size in zip(at, shape, strict=True):
        flat = flat * size + index
    return flat


def delinearize(flat: Dim, shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """The index of offset `flat`, which must lie within `shape`."""
    if 0 in shape:
        return (0,) * len(shape)
    outermost = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    at: list[Dim] = [0] * len(shape)
    for axis in range(len(shape) - 1, outermost, -1):
        at[axis], flat = flat % shape[axis], flat // shape[axis]
    if shape and shape[outermost] != 1:
        at[outermost] = flat
    return tuple(at)
