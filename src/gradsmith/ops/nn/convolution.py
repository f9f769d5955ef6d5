"""Convolutions, as contractions of sliding windows, with channels last."""

from collections.abc import Sequence
from typing import Annotated, Any

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr, Shape
from gradsmith.ir.dims import provably_equal
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ops.attributes import Int, Ints, Operand, OutDType, Sizes
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.spatial import layout_of, per_axis, per_side, relaid
from gradsmith.ops.primitive import NUMBERS, Gradients, common_dtype
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.contraction import contract
from gradsmith.ops.primitives.slices import fold, slice_, windows
from gradsmith.ops.tensor.shapes import reshaped
from gradsmith.ops.tensor.slicing import padded

_PLACES, _TAPS = "zyx", "ijk"
Steps1 = Annotated[Any, per_axis(1)]
Steps2 = Annotated[Any, per_axis(2)]
Steps3 = Annotated[Any, per_axis(3)]
Padding1 = Annotated[Any, per_side(1)]
Padding2 = Annotated[Any, per_side(2)]
Padding3 = Annotated[Any, per_side(3)]
Layout1 = Annotated[str, layout_of("NCW")]
Layout2 = Annotated[str, layout_of("NCHW")]
Layout3 = Annotated[str, layout_of("NCDHW")]
OutLayout1 = Annotated[str | None, layout_of("NCW", optional=True)]
OutLayout2 = Annotated[str | None, layout_of("NCHW", optional=True)]
OutLayout3 = Annotated[str | None, layout_of("NCDHW", optional=True)]


class _Convolution:
    """The three contractions among a convolution's patches, its kernel and its result.

    The kernel is (*taps, c, groups * o). Letters name axes: `n` the batch, `g` the group, and `c`
    and `o` the input and output channels within it.
    """

    def __init__(
        self, kernel: Expr, strides: Sequence[int], dilation: Sequence[int], groups: int
    ) -> None:
        *self.sizes, inputs, outputs = kernel.shape
        if groups < 1 or (isinstance(outputs, int) and outputs % groups):
            raise ShapeError(f"cannot split the weight's {outputs} channels into {groups} groups")
        self.kernel, self.strides, self.dilation, self.groups = kernel, strides, dilation, groups
        self.axes = list(range(1, len(self.sizes) + 1))
        self.channels = {"g": groups, "c": inputs, "o": outputs // groups}
        # Axes of size 1 are left out, so that a depthwise convolution has its channel last.
        g = "g" if groups > 1 else ""
        c, o = ("" if g and self.channels[letter] == 1 else letter for letter in "co")
        places, taps = "n" + _PLACES[: len(self.axes)], _TAPS[: len(self.axes)]
        self.inputs, self.outputs, self.both = g + c, g + o, c + g + o
        self.windows_term = places + g + c + taps
        self.patches_term = places + (g + taps + c if c else taps + g)
        self.kernel_term, self.result_term = taps + self.both, places + self.outputs

    def reaches(self) -> list[Dim]:
        """How far the last tap is from the first, on each axis."""
        return [(size - 1) * gap for size, gap in zip(self.sizes, self.dilation, strict=True)]

    def _split(self, x: Expr, letters: str) -> Expr:
        """`x` with its channel axis split into the axes `letters`."""
        return reshaped(x, (*x.shape[:-1], *(self.channels[letter] for letter in letters)))

    def _split_kernel(self) -> Expr:
        return reshaped(self.kernel, (*self.sizes, *(self.channels[each] for each in self.both)))

    def _merged(self, x: Expr, channels: Dim) -> Expr:
        return reshaped(x, (*x.shape[: len(self.axes) + 1], channels))

    def _patches(self, x: Expr, padding: Shape) -> Expr:
        split = self._split(padded(x, self.axes, padding), self.inputs)
        patches = windows(split, self.axes, self.sizes, self.strides, self.dilation)
        return relaid(patches, self.windows_term, self.patches_term)

    def forward(self, x: Expr, padding: Shape) -> Expr:
        subscripts = f"{self.patches_term},{self.kernel_term}->{self.result_term}"
        y = contract(self._patches(x, padding), self._split_kernel(), subscripts)
        return self._merged(y, self.kernel.shape[-1])

    def kernel_gradient(self, x: Expr, padding: Shape, dy: Expr) -> Expr:
        subscripts = f"{self.patches_term},{self.result_term}->{self.kernel_term}"
        total = contract(self._patches(x, padding), self._split(dy, self.outputs), subscripts)
        return reshaped(total, self.kernel.shape)

    def transposed(self, y: Expr, lengths: Sequence[Dim], padding: Sequence[Dim]) -> Expr:
        """The adjoint of `forward`, for an input that has `lengths` once `padding` is added."""
        if set(self.strides) == {1}:  # a convolution itself, which needs no sums over overlaps
            full = [reach - pad for reach, pad in zip(self.reaches() * 2, padding, strict=True)]
            return convolve(y, self._flipped(), self.strides, full, self.dilation, self.groups)
        subscripts = f"{self.result_term},{self.kernel_term}->{self.patches_term}"
        patches = contract(self._split(y, self.outputs), self._split_kernel(), subscripts)
        patches = relaid(patches, self.patches_term, self.windows_term)
        x = fold(patches, self.axes, lengths, self.strides, self.dilation)
        x = self._merged(x, self.groups * self.channels["c"])
        return padded(x, self.axes, [-pad for pad in padding])

    def _flipped(self) -> Expr:
        """The kernel with its taps reversed, and its input and output channels exchanged."""
        kernel, rest = self._split_kernel(), len(self.both)
        starts = [size - 1 for size in self.sizes] + [0] * rest
        kernel = slice_(kernel, starts, kernel.shape, [-1] * len(self.sizes) + [1] * rest)
        kernel = relaid(kernel, self.kernel_term, self.kernel_term[:-rest] + self.both[::-1])
        return reshaped(kernel, (*self.sizes, self.channels["o"], self.groups * self.channels["c"]))


@composite("nn.convolve")
def convolve(
    data: Operand, kernel: Operand, strides: Ints, padding: Sizes, dilation: Ints, groups: Int = 1
) -> Expr:
    """The core of the convolutions: (n, *places, c) with (*taps, c / groups, o), on 1 to 3 axes.

    `padding` lists the zeros before each axis, then after each; negative amounts crop.
    """
    rank = len(strides)
    if not 1 <= rank <= len(_TAPS) or (len(padding), len(dilation)) != (2 * rank, rank):
        raise InvalidValueError("each of 1 to 3 axes needs a stride, a dilation and two paddings")
    if not data.ndim == kernel.ndim == rank + 2:
        raise ShapeError(f"{data.type} and {kernel.type} must both have rank {rank + 2}")
    convolution = _Convolution(kernel, strides, dilation, groups)
    _check_channels(data, kernel.shape[-2], groups)
    return convolution.forward(data, padding)


def _check_channels(x: Expr, in_group: Dim, groups: int = 1) -> None:
    # Whether a symbolic count divides evenly is checked at entry, where it is split.
    channels, expected = x.shape[-1], in_group * groups
    uneven = isinstance(channels, int) and channels % groups
    if uneven or not provably_equal(channels // groups, in_group):
        raise ShapeError(f"the data has {channels} channels, but the weight takes {expected}")


@convolve.gradient
def _convolve_gradient(
    dy: Expr, y: Expr, data: Expr, kernel: Expr, padding: Shape, **geometry: Any
) -> Gradients:
    convolution = _Convolution(kernel, **geometry)
    lengths = padded(data, convolution.axes, padding).shape[1:-1]
    ddata = reshaped(convolution.transposed(dy, lengths, padding), data.shape)
    return ddata, convolution.kernel_gradient(data, padding, dy)


def _convolve_transposed(
    x: Expr,
    kernel: Expr,
    strides: Sequence[int],
    padding: Shape,
    output_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Expr:
    convolution = _Convolution(kernel, strides, dilation, groups)
    _check_channels(x, kernel.shape[-1])
    if any(
        extra >= max(steps) for extra, *steps in zip(output_padding, strides, dilation, strict=True)
    ):
        raise InvalidValueError(
            f"output_padding {output_padding} must be less than the stride or the dilation"
        )
    axes = zip(x.shape[1:-1], strides, convolution.reaches(), strict=True)
    lengths = [(size - 1) * stride + reach + 1 for size, stride, reach in axes]
    extras = [0] * len(strides) + list(output_padding)
    cropped = [pad - extra for pad, extra in zip(padding, extras, strict=True)]
    return convolution.transposed(x, lengths, cropped)


def _in_layouts(
    data: Expr,
    weight: Expr,
    geometry: tuple[Any, ...],
    layouts: tuple[str, str, str | None],
    out_dtype: str | None,
    transposed: bool = False,
) -> Expr:
    """A convolution between the user's layouts and dtypes."""
    data_layout, kernel_layout, out_layout = layouts
    spatial = "DHW"[-len(geometry[0]) :]
    stored = common_dtype([data, weight], NUMBERS)
    result = out_dtype or stored
    dtype = "float64" if "float64" in (stored, result) else stored if is_float(stored) else result
    x = relaid(data, data_layout, f"N{spatial}C")
    # One permutation and nothing else, so that the back end stores the weight in this order.
    kernel = relaid(weight, kernel_layout, spatial + ("OI" if transposed else "IO"))
    x, kernel = (as_dtype_of(each, compute_dtype(dtype)) for each in (x, kernel))
    y = _convolve_transposed(x, kernel, *geometry) if transposed else convolve(x, kernel, *geometry)
    return relaid(as_dtype_of(y, result), f"N{spatial}C", out_layout or data_layout)


@composite("nn.conv1d")
def conv1d(
    data: Operand,
    weight: Operand,
    strides: Steps1 = 1,
    padding: Padding1 = 0,
    dilation: Steps1 = 1,
    groups: Int = 1,
    data_layout: Layout1 = "NCW",
    kernel_layout: Annotated[str, layout_of("OIW")] = "OIW",
    out_layout: OutLayout1 = None,
    out_dtype: OutDType = None,
) -> Expr:
    """Cross-correlation along one axis. `padding` is one amount or (left, right)."""
    layouts = data_layout, kernel_layout, out_layout
    return _in_layouts(data, weight, (strides, padding, dilation, groups), layouts, out_dtype)


@composite("nn.conv2d")
def conv2d(
    data: Operand,
    weight: Operand,
    strides: Steps2 = (1, 1),
    padding: Padding2 = (0, 0),
    dilation: Steps2 = (1, 1),
    groups: Int = 1,
    data_layout: Layout2 = "NCHW",
    kernel_layout: Annotated[str, layout_of("OIHW")] = "OIHW",
    out_layout: OutLayout2 = None,
    out_dtype: OutDType = None,
) -> Expr:
    """Cross-correlation of images. `padding` is one amount, two, or (top, left, bottom, right)."""
    layouts = data_layout, kernel_layout, out_layout
    return _in_layouts(data, weight, (strides, padding, dilation, groups), layouts, out_dtype)


@composite("nn.conv3d")
def conv3d(
    data: Operand,
    weight: Operand,
    strides: Steps3 = (1, 1, 1),
    padding: Padding3 = (0, 0, 0),
    dilation: Steps3 = (1, 1, 1),
    groups: Int = 1,
    data_layout: Layout3 = "NCDHW",
    kernel_layout: Annotated[str, layout_of("OIDHW")] = "OIDHW",
    out_layout: OutLayout3 = None,
    out_dtype: OutDType = None,
) -> Expr:
    """Cross-correlation of volumes. `padding` is one amount, three, or three before and after."""
    layouts = data_layout, kernel_layout, out_layout
    return _in_layouts(data, weight, (strides, padding, dilation, groups), layouts, out_dtype)


@composite("nn.conv1d_transpose")
def conv1d_transpose(
    data: Operand,
    weight: Operand,
    strides: Steps1 = 1,
    padding: Padding1 = 0,
    output_padding: Annotated[Any, per_axis(1, least=0)] = 0,
    dilation: Steps1 = 1,
    groups: Int = 1,
    data_layout: Layout1 = "NCW",
    kernel_layout: Annotated[str, layout_of("IOW")] = "IOW",
    out_layout: OutLayout1 = None,
    out_dtype: OutDType = None,
) -> Expr:
    """The adjoint of `nn.conv1d`. `output_padding` lengthens the result at its end."""
    geometry = strides, padding, output_padding, dilation, groups
    layouts = data_layout, kernel_layout, out_layout
    return _in_layouts(data, weight, geometry, layouts, out_dtype, transposed=True)


@composite("nn.conv2d_transpose")
def conv2d_transpose(
    data: Operand,
    weight: Operand,
    strides: Steps2 = (1, 1),
    padding: Padding2 = (0, 0),
    output_padding: Annotated[Any, per_axis(2, least=0)] = (0, 0),
    dilation: Steps2 = (1, 1),
    groups: Int = 1,
    data_layout: Layout2 = "NCHW",
    kernel_layout: Annotated[str, layout_of("IOHW")] = "IOHW",
    out_layout: OutLayout2 = None,
    out_dtype: OutDType = None,
) -> Expr:
    """The adjoint of `nn.conv2d`. `output_padding` extends the result's bottom and right."""
    geometry = strides, padding, output_padding, dilation, groups
    layouts = data_layout, kernel_layout, out_layout
    return _in_layouts(data, weight, geometry, layouts, out_dtype, transposed=True)


@composite("nn.conv3d_transpose")
def conv3d_transpose(
    data: Operand,
    weight: Operand,
    strides: Steps3 = (1, 1, 1),
    padding: Padding3 = (0, 0, 0),
    output_padding: Annotated[Any, per_axis(3, least=0)] = (0, 0, 0),
    dilation: Steps3 = (1, 1, 1),
    groups: Int = 1,
    data_layout: Layout3 = "NCDHW",
    kernel_layout: Annotated[str, layout_of("IODHW")] = "IODHW",
    out_layout: OutLayout3 = None,
    out_dtype: OutDType = None,
) -> Expr:
    """The adjoint of `nn.conv3d`. `output_padding` extends the result at the end of each axis."""
    geometry = strides, padding, output_padding, dilation, groups
    layouts = data_layout, kernel_layout, out_layout
    return _in_layouts(data, weight, geometry, layouts, out_dtype, transposed=True)
