"""Recognising the products of a 3 x 3 convolution of stride 1, by how they index their operand."""

from gradsmith.backends.cpu.gemm.packing import is_contiguous
from gradsmith.backends.cpu.operands import Operand, operand
from gradsmith.backends.cpu.winograd import transforms
from gradsmith.backends.cpu.winograd.forward import PackedWeights, WeightsSpec, WinogradSpec
from gradsmith.backends.cpu.winograd.gradient import GradientSpec, channel_blocks
from gradsmith.backends.cpu.winograd.transforms import SIDE, TAPS, Tiling
from gradsmith.ir import Call, Expr
from gradsmith.ir.dims import Counter
from gradsmith.loops.scalars import Index, Scalar, nonnegative, select
from gradsmith.lower.kernel import clamp
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.sizes import nominal
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.primitives.contraction import contract

# Images, rows, columns, two taps and input channels; then output channels.
_FORWARD, _GRADIENT = "abcdef,defg->abcg", "abcdef,abcg->defg"
_LEAST_CHANNELS = 16  # with fewer, the transforms cost what the products save
_LEAST_SIDE = 4  # of the result: smaller ones waste most of their tiles
_LEAST_TILES = 24  # that repay transforming the weights
_PART_TILES = 192  # the fewest that repay storing a partial gradient and adding it up
_MOST_BLOCKS = 16  # parts times blocks of channels: fixed, so that threads do not change a sum


def lower_winograd(call: Call, stages: StageBuilder) -> Tensor | None:
    """The result of a contraction, if it is one that these kernels do sooner."""
    if call.op is not contract or call.attrs.subscripts not in (_FORWARD, _GRADIENT):
        return None
    patches, other = call.args
    channels = patches.shape[-1], call.shape[-1]
    if call.dtype not in ("float32", "float64") or stages.target.vector_bytes == 0:
        return None
    if not all(isinstance(n, int) and n >= _LEAST_CHANNELS for n in channels):
        return None
    if patches.shape[3:5] != (TAPS, TAPS) or min(map(nominal, patches.shape[1:3])) < _LEAST_SIDE:
        return None
    data = _under_windows(stages, patches)
    if data is None or nominal(Tiling(data).count) < _LEAST_TILES or not _has_runs(data):
        return None
    if call.attrs.subscripts == _FORWARD:
        return _forward(call, data, operand(stages, other), stages)
    dy = operand(stages, other)
    return _gradient(call, data, dy, stages) if _has_runs(dy) else None


def _under_windows(stages: StageBuilder, patches: Expr) -> Operand | None:
    """The images of which `patches` are the windows: a tap is as good as a step of the window."""
    n, y, x, i, j, c = (Counter(f"w{axis}", size) for axis, size in enumerate(patches.shape))
    image = n.dim if n.extent != 1 else 0
    moved = stages.element(patches, (image, y.dim + i.dim, x.dim + j.dim, 0, 0, c.dim))
    if stages.element(patches, (image, y.dim, x.dim, i.dim, j.dim, c.dim)) is not moved:
        return None
    rows, columns = (Counter(each.name, each.extent + TAPS - 1) for each in (y, x))
    value = stages.element(patches, (image, rows.dim, columns.dim, 0, 0, c.dim))
    return Operand(value, (n, rows, columns, c))


def _has_runs(images: Operand) -> bool:
    """Whether the channels of a pixel lie side by side."""
    pixel = [counter.dim for counter in images.counters[:3]]
    return is_contiguous(lambda channel: images(*pixel, channel), _LEAST_CHANNELS)


def _forward(call: Call, data: Operand, kernel: Operand, stages: StageBuilder) -> Tensor:
    size = PackedWeights(stages.target, call.dtype, *kernel.shape[2:]).size
    weights = stages.allocate((size,), call.dtype).buffer
    stages.add(WeightsSpec(kernel, weights))
    tensor = stages.allocate(call.shape, call.dtype)
    counters = tuple(Counter(f"y{axis}", size) for axis, size in enumerate(call.shape))
    stages.add(WinogradSpec(data, weights, tensor.place(tuple(x.dim for x in counters)), counters))
    return tensor


def _gradient(call: Call, data: Operand, dy: Operand, stages: StageBuilder) -> Tensor:
    (down, _), (across, _) = map(channel_blocks, call.shape[2:])
    parts = clamp(Tiling(data).count // _PART_TILES, 1, max(_MOST_BLOCKS // (down * across), 1))
    shape = (SIDE, *call.shape[1:])
    sums = stages.allocate(shape, call.dtype)
    partials = sums if parts == 1 else stages.allocate((parts, *shape), call.dtype)
    stages.add(GradientSpec(data, dy, partials.buffer, parts))
    if parts != 1:
        stages.combine_parts(sums.buffer, partials.buffer, parts, "add")

    def element(at: Index) -> Scalar:
        tap, *rest = at
        first, second, third = transforms.weights_adjoint(
            [sums.read((n, *rest)) for n in range(SIDE)]
        )
        return select(nonnegative(tap - 2), third, select(nonnegative(tap - 1), second, first))

    return stages.map(call.shape, element, call.dtype)
