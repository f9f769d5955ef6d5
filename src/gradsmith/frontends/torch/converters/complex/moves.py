"""Views, copies and sums of complex tensors, through the converters of real ones."""

from collections.abc import Sequence
from typing import Any

from gradsmith.frontends.torch.converters import elementwise, indexing, views
from gradsmith.frontends.torch.converters.complex.pairs import (
    Complex,
    converts_complex,
    for_a_part,
    paired,
    part_of,
    parts,
)
from gradsmith.frontends.torch.converters.registry import CONVERTERS, Site, op, refuse
from gradsmith.ir import Expr

# These keep the pairs together, so that a write to the view can be undone. Each is listed with the
# positions of its axes among the arguments after the tensor.
_VIEWS = {
    "view.default _unsafe_view reshape flatten unflatten unsqueeze expand expand_as": (),
    "alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg": (),
    "slice select narrow.default unbind": (0,),
    "split split_with_sizes chunk": (1,),
    "transpose": (0, 1),
}
# These are linear in their first argument, and the others hold no elements.
_LINEAR = (
    "sum", "mean", "cumsum", "flip", "repeat", "tile", "diagonal", "unfold", "tril", "triu",
    "index.Tensor", "index_select", "gather",
)  # fmt: skip


def _register_view(name: str, axes: Sequence[int]) -> None:
    @converts_complex(name)
    def view(site: Site, x: Complex, *args: Any, **options: Any) -> Any:
        counted = [each % max(x.ndim, 1) if n in axes else each for n, each in enumerate(args)]
        return CONVERTERS[name](site, x.pairs, *counted, **options)


def _register_linear(name: str) -> None:
    @converts_complex(name)
    def linear(site: Site, x: Any, *args: Any, **options: Any) -> Expr:
        refuse(not site.is_complex, "from complex to real numbers")
        operands = (part_of(x, which, site.dtype) for which in (0, 1))
        convert = CONVERTERS[name]
        return paired(site, *(convert(for_a_part(site), y, *args, **options) for y in operands))


for _names, _axes in _VIEWS.items():
    for _name in _names.split():
        _register_view(_name, _axes)
for _name in _LINEAR:
    _register_linear(_name)


@converts_complex("view_as_real", "view_as_complex")
def reinterpret(site: Site, x: Complex | Expr) -> Expr:
    return x.pairs if isinstance(x, Complex) else x


@converts_complex("real")
def real_part(site: Site, x: Complex) -> Expr:
    return x.part(0)


@converts_complex("imag")
def imaginary_part(site: Site, x: Complex) -> Expr:
    return x.part(1)


@converts_complex("permute")
def permute(site: Site, x: Complex, axes: Sequence[int]) -> Expr:
    return op.permute_dims(x.pairs, [*(axis % x.ndim for axis in axes), x.ndim])


@converts_complex("squeeze")
def squeeze(site: Site, x: Complex, axes: Any = None) -> Expr:
    dropped = [axis % max(x.ndim, 1) for axis in views.squeezed_axes(x.ndim, axes)]
    return views.squeeze(site, x.pairs, dropped)


@converts_complex("to", "_to_copy", "type_as")
def convert(site: Site, x: Any, *_: Any, **__: Any) -> Expr:
    if site.is_complex:
        return x.pairs if isinstance(x, Complex) else paired(site, *parts(site, x))
    return op.any(x.pairs, -1) if site.dtype == "bool" else part_of(x, 0, site.dtype)


@converts_complex("copy")
def copy(site: Site, destination: Any, source: Any, non_blocking: bool) -> Expr:
    return site.filled(convert(site, source))


@converts_complex("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")
def zeros(site: Site, *_: Any, **__: Any) -> Expr:
    return site.filled(0)


@converts_complex("full", "full_like", "new_full", "fill", "scalar_tensor")
def full(site: Site, *args: Any, **_: Any) -> Expr:
    return paired(site, *parts(site, args[-1])) if site.is_complex else site.filled(args[-1])


@converts_complex("ones", "ones_like", "new_ones")
def ones(site: Site, *_: Any, **__: Any) -> Expr:
    return full(site, 1)


def _register_join(name: str) -> None:
    @converts_complex(name)
    def join(site: Site, tensors: Sequence[Any], axis: int) -> Expr:
        groups = ([part_of(x, which, site.dtype) for x in tensors] for which in (0, 1))
        return paired(site, *(CONVERTERS[name](for_a_part(site), each, axis) for each in groups))


_register_join("cat")
_register_join("stack")


@converts_complex("where.self", "where.ScalarSelf", "where.ScalarOther")
def where(site: Site, condition: Expr, x: Any, y: Any) -> Expr:
    sides = zip(parts(site, x), parts(site, y), strict=True)
    return paired(site, *(elementwise.where(for_a_part(site), condition, *pair) for pair in sides))


@converts_complex("masked_fill")
def masked_fill(site: Site, x: Complex, mask: Expr, value: Any) -> Expr:
    return where(site, mask, value, x)


@converts_complex("constant_pad_nd")
def pad(site: Site, x: Complex, widths: Sequence[Any], value: Any) -> Expr:
    refuse(value, "with a value other than 0")
    return views.pad_with_value(site, x.pairs, [0, 0, *widths], 0)


@converts_complex("index_put")
def index_put(site: Site, x: Complex, indices: Any, values: Any, accumulate: bool) -> Expr:
    def put(which: int) -> Expr:
        new = part_of(values, which, site.dtype)
        return indexing.index_put(for_a_part(site), x.part(which), indices, new, accumulate)

    return paired(site, put(0), put(1))
