"""Convolution and pooling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradsmith.errors import InvalidValueError, ShapeError, UnsupportedError
from gradsmith.frontends.formulas import convolved, norm
from gradsmith.frontends.onnx.converters.axes import widened
from gradsmith.frontends.onnx.node import Node, add_converters, converts
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dims import ceil_divide, dim_max, product, provably_nonnegative
from gradsmith.ops import op
from gradsmith.ops.nn.common import along, flat_positions
from gradsmith.ops.tensor.shapes import moved
from gradsmith.ops.tensor.slicing import padded

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Geometry(NamedTuple):
    """A window on the spatial axes, in the order in which our pooling ops take these."""

    sizes: Sequence[Dim]
    strides: Sequence[int]
    padding: Sequence[Dim]  # before each axis, then after each
    dilations: Sequence[int]

    @property
    def axes(self) -> range:
        return range(2, 2 + len(self.sizes))

    def spans(self) -> list[Dim]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.sizes, self.dilations, strict=True)]

    def covered(self, counts: Sequence[Dim]) -> list[Dim]:
        """The length of each axis that `counts` windows cover."""
        axes = zip(counts, self.strides, self.spans(), strict=True)
        return [(count - 1) * stride + span for count, stride, span in axes]


def _declared(node: Node, sizes: Sequence[Dim]) -> Geometry:
    rank = len(sizes)
    strides, gaps = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    padding = node.get("pads") or [0] * 2 * rank
    if not rank or (len(strides), len(gaps), len(padding)) != (rank, rank, 2 * rank):
        raise InvalidValueError(f"strides, dilations and pads do not suit a window of {sizes}")
    if tuple(node.get("kernel_shape", sizes)) != tuple(sizes):
        raise ShapeError(f"kernel_shape is {node['kernel_shape']}, but the weight has {sizes}")
    valid = node.choice("auto_pad", *_AUTO_PADS) == "VALID"
    return Geometry(sizes, strides, [0] * 2 * rank if valid else padding, gaps)


def _shared(node: Node, totals: Sequence[Dim]) -> list[Dim]:
    """Padding split evenly between the two ends of each axis."""
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if node["auto_pad"] == "SAME_UPPER" else more + less


def _geometry(node: Node, x: Expr, sizes: Sequence[Dim]) -> Geometry:
    window = _declared(node, sizes)
    if x.ndim != len(sizes) + 2:
        raise ShapeError(f"a window of {tuple(sizes)} does not suit {x.type}")
    if not node["auto_pad"].startswith("SAME"):
        return window
    lengths = x.shape[2:]
    needed = window.covered(list(map(ceil_divide, lengths, window.strides)))
    totals = [dim_max(need - length, 0) for need, length in zip(needed, lengths, strict=True)]
    return window._replace(padding=_shared(node, totals))


def _biased(y: Expr, bias: Expr | None) -> Expr:
    return y if bias is None else y + along(bias, 1, y.ndim)


@converts("Conv")
def conv(node: Node, x: Expr, weight: Expr, bias: Expr | None = None) -> Any:
    x = node.sizes.fit_axis(x, 1, weight.shape[1] * node["group"])
    window = _geometry(node, x, weight.shape[2:])
    return _biased(convolved(x, weight, *window[1:], node["group"]), bias)


def _spread_out(x: Expr, weight: Expr, window: Geometry, groups: int) -> Any:
    """The whole transposed convolution, as a convolution of `x` with zeros between its elements."""
    rank, (inputs, outputs, *sizes) = len(window.sizes), weight.shape
    lengths = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], window.strides, strict=True)]
    sparse = op.unslice(x, [0] * x.ndim, (*x.shape[:2], *lengths), (1, 1, *window.strides))
    grouped = op.reshape(op.flip(weight, window.axes), (groups, inputs // groups, outputs, *sizes))
    kernel = op.reshape(moved(grouped, 2, 1), (groups * outputs, inputs // groups, *sizes))
    padding = [span - 1 for span in window.spans()] * 2
    return convolved(sparse, kernel, [1] * rank, padding, window.dilations, groups)


@converts("ConvTranspose")
def conv_transpose(node: Node, x: Expr, weight: Expr, bias: Expr | None = None) -> Any:
    x, groups = node.sizes.fit_axis(x, 1, weight.shape[0]), node["group"]
    window = _declared(node, weight.shape[2:])
    rank, padding = len(window.sizes), window.padding
    extra = node.get("output_padding") or [0] * rank
    wanted = node.get("output_shape", [])[-rank:]
    if not wanted and node["auto_pad"].startswith("SAME"):
        wanted = [n * stride for n, stride in zip(x.shape[2:], window.strides, strict=True)]
    if wanted:
        axes = zip(window.covered(x.shape[2:]), extra, wanted, strict=True)
        totals = [whole + more - want for whole, more, want in axes]
        # What the windows do not reach is filled in at the end.
        padding = _shared(node, [dim_max(total, 0) for total in totals])
        extra = [more + dim_max(-total, 0) for more, total in zip(extra, totals, strict=True)]
    if rank > 2:
        y = _spread_out(x, weight, window, groups)
    else:
        transposed = (op.nn.conv1d_transpose, op.nn.conv2d_transpose)[rank - 1]
        if all(map(provably_nonnegative, padding)) and all(
            isinstance(more, int) and 0 <= more < stride
            for more, stride in zip(extra, window.strides, strict=True)
        ):
            y = transposed(x, weight, window.strides, padding, extra, window.dilations, groups)
            return _biased(y, bias)
        y = transposed(x, weight, window.strides, 0, 0, window.dilations, groups)
    growth = [more - cut for more, cut in zip([0] * rank + extra, padding, strict=True)]
    return _biased(padded(y, window.axes, growth), bias)


def _pooled(node: Node, x: Expr, window: Geometry, kind: str) -> Any:
    # auto_pad fixes the size of the result by itself.
    ceil = bool(node.get("ceil_mode")) and not node["auto_pad"].startswith("SAME")
    flags, rank = (ceil, bool(node.get("count_include_pad"))), len(window.sizes)
    if rank <= 2:
        return getattr(op.nn, f"{kind}_pool{rank}d")(x, *window, *flags)
    for index in reversed(range(rank)):  # both kinds can be taken one axis at a time
        last = moved(x, 2 + index, -1)
        rows = op.reshape(last, (last.shape[0], product(last.shape[1:-1]), last.shape[-1]))
        rows = getattr(op.nn, f"{kind}_pool1d")(
            rows, *(part[index::rank] for part in window), *flags
        )
        x = moved(op.reshape(rows, (*last.shape[:-1], rows.shape[-1])), -1, 2 + index)
    return x


def _windows(x: Expr, window: Geometry, counts: Sequence[Dim], outside: float) -> Any:
    """Exactly `counts` windows of `x`, with their own axes last."""
    before = window.padding[: len(counts)]
    axes = zip(window.covered(counts), before, x.shape[2:], strict=True)
    whole = padded(x, window.axes, [*before, *(need - a - n for need, a, n in axes)], outside)
    return op.windows(whole, window.axes, window.sizes, window.strides, window.dilations)


@converts("AveragePool")
def average_pool(node: Node, x: Expr) -> Any:
    window = _geometry(node, x, node["kernel_shape"])
    if node["ceil_mode"] and node["count_include_pad"] and set(window.dilations) != {1}:
        # The specification and the runtimes disagree on whether a window's overhang counts.
        raise UnsupportedError("with dilations, ceil_mode and count_include_pad together")
    return widened(lambda x: _pooled(node, x, window, "avg"), x)


@converts("MaxPool")
def max_pool(node: Node, x: Expr) -> Any:
    window = _geometry(node, x, node["kernel_shape"])
    y = _pooled(node, x, window, "max")
    if not node.wants(1):
        return y
    rank, counts = len(window.sizes), y.shape[2:]
    places = _windows(op.broadcast_to(flat_positions(x.shape), x.shape), window, counts, -1)
    best = op.equal(_windows(x, window, counts, 0), op.reshape(y, (*y.shape, *[1] * rank)))
    first = op.min(op.where(best & (places >= 0), places, x.tensor_type.size), range(-rank, 0))
    if node.get("storage_order"):  # column-major within each plane
        order = [0, 1, *window.axes[::-1]]
        turned = tuple(x.shape[axis] for axis in order)
        numbers = op.permute_dims(op.broadcast_to(flat_positions(turned), turned), order)
        first = op.gather(op.reshape(numbers, (-1,)), [first])
    return y, first


@converts("LpPool")
def lp_pool(node: Node, x: Expr) -> Any:
    window = _geometry(node, x, node["kernel_shape"])
    counts, taps = _pooled(node, x, window, "max").shape[2:], range(-len(window.sizes), 0)
    return widened(lambda x: norm(_windows(x, window, counts, 0), node["p"], taps, False), x)


add_converters(
    GlobalAveragePool=lambda node, x: op.mean(x, range(2, x.ndim), True),
    GlobalMaxPool=lambda node, x: op.max(x, range(2, x.ndim), True),
    GlobalLpPool=lambda node, x: widened(lambda x: norm(x, node["p"], range(2, x.ndim), True), x),
)


@converts("MaxUnpool")
def max_unpool(node: Node, x: Expr, indices: Expr, output_shape: Expr | None = None) -> Any:
    window = _declared(node, node["kernel_shape"])
    rank, pads = len(window.sizes), window.padding
    lengths = [n - pads[i] - pads[rank + i] for i, n in enumerate(window.covered(x.shape[2:]))]
    shape = (*x.shape[:2], *lengths)
    if output_shape is not None and tuple(node.dims(output_shape, "a shape")) != shape:
        # The specification and the runtimes disagree on which shape the indices count in.
        raise UnsupportedError("with an output shape that its window does not give")
    at, x = (op.reshape(each, (-1,)) for each in (node.sizes.fit(indices, x.shape), x))
    return op.reshape(op.scatter_elements(op.zeros([product(shape)], x.dtype), at, x), shape)


@converts("Col2Im")
def columns_to_image(node: Node, x: Expr, image_shape: Expr, block_shape: Expr) -> Any:
    image = node.dims(image_shape, "a shape")
    window = _declared(node, node.dims(block_shape, "a shape"))
    rank, pads = len(image), window.padding
    lengths = [n + pads[i] + pads[rank + i] for i, n in enumerate(image)]
    axes = zip(lengths, window.spans(), window.strides, strict=True)
    counts = [(length - span) // stride + 1 for length, span, stride in axes]
    channels = x.shape[1] // product(window.sizes)
    blocks = op.reshape(x, (x.shape[0], channels, *window.sizes, *counts))
    blocks = op.permute_dims(blocks, (0, 1, *range(2 + rank, 2 + 2 * rank), *window.axes))
    whole = op.fold(blocks, window.axes, lengths, window.strides, window.dilations)
    return padded(whole, window.axes, [-pad for pad in pads])
