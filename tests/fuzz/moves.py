"""The ways to make a new value from `x`. A move that does not fit raises `gs.Error`."""

import gradsmith as gs
from gradsmith.ir.dims import dim_max, product
from gradsmith.ir.dtypes import DTYPES, is_float

op = gs.op
MOVES = []  # each with the least rank that it takes, repeated by its weight


def move(weight, rank=0):
    def register(function):
        MOVES.extend([(function, rank)] * weight)
        return function

    return register


def _axis(b, x):
    return b.random.randrange(x.ndim)


def _axes(b, x):
    return b.random.sample(range(x.ndim), b.random.randint(1, x.ndim))


def _replaced(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def _partner(b, x):
    """A value that broadcasts against `x`."""
    if b.chance(0.5):
        return b.like(x.shape, x.dtype)
    shape = [1 if b.chance(0.4) else size for size in x.shape]
    return b.like(shape[b.random.randint(0, x.ndim) :], x.dtype)


@move(4)
def unary(b, x):
    exact = [op.negative, op.abs, op.sign, op.floor, op.ceil, op.round, op.square, op.nn.relu]
    smooth = [op.tanh, op.sin, op.cos, op.erf, op.sigmoid, op.nn.gelu, op.nn.silu]
    smooth += [lambda x, f=f: f(op.abs(x) + 1) for f in (op.sqrt, op.log, op.log1p)]
    smooth += [lambda x: op.power(op.abs(x) + 1, 0.75), lambda x: op.power(x, 3)]
    smooth += [lambda x, f=f: f(-op.abs(x)) for f in (op.exp, op.expm1)]
    return b.random.choice(smooth if is_float(x.dtype) and b.chance(0.4) else exact)(x)


@move(8)
def binary(b, x):
    common = [op.add, op.subtract, op.multiply]
    rare = [op.maximum, op.minimum, op.divide, op.floor_divide, op.mod]
    other = _partner(b, x) if b.chance(0.85) else gs.const(b.random.randint(0, 3), x.dtype)
    return b.random.choice(rare if b.chance(0.2) else common)(*b.random.sample([x, other], 2))


@move(1)
def choose(b, x):
    compare = b.random.choice([op.less, op.greater_equal, op.equal, op.not_equal])
    condition = compare(x, _partner(b, x))
    if b.chance(0.3):
        condition = op.logical_xor(condition, b.like(x.shape[-1:], "bool"))
    if x.ndim and b.chance(0.3):
        condition = b.random.choice([op.any, op.all])(condition, _axes(b, x), keepdims=True)
    return op.where(condition, x, _partner(b, x))


@move(1)
def convert(b, x):
    y = x.astype(b.random.choice(DTYPES))
    return y.astype(b.main_dtype) if y.dtype == "bool" or b.chance(0.5) else y


@move(1)
def mark(b, x):
    def masked(x):
        noise = op.random.uniform(b.fresh((), "int64"), _positions(b, x.shape[-1:]))
        return x * (noise < 0.5).astype(x.dtype)

    def checkpointed(x):
        return op.grad.end_checkpoint(op.square(op.grad.start_checkpoint(x) + 1))

    return b.random.choice([op.stop_gradient, op.grad.recompute, masked, checkpointed])(x)


@move(3, rank=2)
def permute(b, x):
    return op.permute_dims(x, b.random.sample(range(x.ndim), x.ndim))


@move(4)
def reshape(b, x):
    factors = []
    for size in x.shape:
        parts = [n for n in (2, 3, 4, 5, 8) if isinstance(size, int) and size % n == 0]
        part = b.random.choice([1, *parts])
        factors += b.random.sample([part, size // part], 2) if part > 1 else [size]
    if b.chance(0.3):
        b.random.shuffle(factors)
    shape = [1] if b.chance(0.1) else []
    for factor in factors:
        shape.append(shape.pop() * factor if shape and b.chance(0.35) else factor)
    return op.reshape(x, shape)


@move(1)
def stretch(b, x):
    axis = b.random.randint(0, x.ndim)
    x = op.expand_dims(x, axis)
    return op.broadcast_to(x, _replaced(x.shape, axis, b.size()))


@move(3, rank=1)
def cut(b, x):
    axis, step = _axis(b, x), b.random.choice((1, 1, 1, 2, 3, -1, -2))
    begin, end = (b.random.choice((None, None, 1, 2, -1, -3)) for _ in range(2))
    if b.chance(0.4) or (begin is not None and end is not None):
        begin, end = (b.random.choice((None, 1)), None) if step > 0 else (None, None)
    return op.strided_slice(x, [axis], [begin], [end], [step])


@move(2, rank=1)
def pad(b, x):
    starts, shape, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
    for axis in _axes(b, x)[:2]:
        step, before, after = b.random.choice((1, 1, 1, 2)), *b.random.choices((0, 1, 2, 8), k=2)
        starts[axis], steps[axis] = before, step
        shape[axis] = before + shape[axis] * step + after
    return op.unslice(x, starts, shape, steps, b.random.choice((0, 0, 1)))


@move(3, rank=1)
def join(b, x):
    axis = _axis(b, x)
    if b.chance(0.3):  # a rotation keeps the type, so it may be written back in place
        half = x.shape[axis] // b.random.choice((2, 3))
        zeros, ones = [0] * x.ndim, [1] * x.ndim
        spans = [(half, x.shape[axis] - half), (0, half)]
        parts = [
            op.slice(x, _replaced(zeros, axis, start), _replaced(x.shape, axis, size), ones)
            for start, size in spans
        ]
        return op.concat(parts, axis)
    sizes = [b.random.choice((x.shape[axis], 1, b.size())) for _ in range(b.random.randint(1, 3))]
    parts = [x, *(b.like(_replaced(x.shape, axis, size), x.dtype) for size in sizes)]
    return op.concat(b.random.sample(parts, len(parts)), axis)


@move(1, rank=1)
def repeat(b, x):
    axis = _axis(b, x)
    if b.chance(0.5):
        return op.repeat(x, b.random.randint(2, 3), axis)
    return op.tile(x, _replaced([1] * x.ndim, axis, 2))


@move(2, rank=1)
def slide(b, x):
    axes = _axes(b, x)[:2]
    sizes, strides, gaps = (
        b.random.choices(c, k=len(axes)) for c in ((1, 2, 3, 5), *[(1, 1, 2)] * 2)
    )
    y = op.windows(x, axes, sizes, strides, gaps)
    if b.chance(0.3):
        return op.fold(binary(b, y), axes, [x.shape[axis] for axis in axes], strides, gaps)
    return b.random.choice([op.sum, op.max])(y, range(x.ndim, y.ndim)) if b.chance(0.6) else y


def _reduced(b, x, keepdims):
    reducer = b.random.choice([op.sum] * 5 + [op.max, op.min, op.mean, op.prod])
    return reducer(op.sign(x) if reducer is op.prod else x, _axes(b, x), keepdims)


@move(4, rank=1)
def reduce(b, x):
    return _reduced(b, x, b.chance(0.4))


@move(4, rank=1)
def recentre(b, x):
    return b.random.choice([op.subtract, op.multiply])(x, _reduced(b, x, True))


@move(1, rank=1)
def accumulate(b, x):
    return op.running_sum(x, _axis(b, x), b.chance(0.5))


@move(2, rank=1)
def along_axis(b, x):
    axis = _axis(b, x)
    return b.random.choice(
        [
            lambda: op.nn.softmax(x, axis),
            lambda: op.nn.log_softmax(x, axis),
            lambda: op.nn.layer_norm(x, *(b.like(x.shape[-1:], x.dtype) for _ in "gb"), axes=[-1]),
            lambda: op.argmax(x, axis).astype(x.dtype),
            lambda: op.flip(x, axis),
            lambda: op.tril(x),
        ]
    )()


@move(7, rank=1)
def contract(b, x):
    own = "abcdef"[: x.ndim]
    roles = [b.random.choice(("kept", "kept", "summed", "summed", "batch")) for _ in own]
    if x.ndim > 1 and b.chance(0.7):
        first, second = b.random.sample(range(x.ndim), 2)
        roles[first], roles[second] = "kept", "summed"
    sizes = dict(zip(own, x.shape, strict=True))
    shared = [c for c, role in zip(own, roles, strict=True) if role != "kept"]
    left = [c for c, role in zip(own, roles, strict=True) if role != "summed"]
    larger = max(([sizes[c] for c in side] for side in (shared, left)), key=b.elements)
    new = "xy"[: b.random.choice((0, 1, 1, 1, 1, 2))]
    sizes |= dict(zip(new, b.shape(len(new), larger), strict=True))
    second, result = [*shared, *new], [*left, *new]
    for letters in (second, result):
        if b.chance(0.4):
            b.random.shuffle(letters)
    other = b.like([sizes[c] for c in second], x.dtype)
    y = op.contract(x, other, f"{own},{''.join(second)}->{''.join(result)}")
    return binary(b, y) if b.chance(0.5) else y


@move(1, rank=3)
def convolve(b, x):
    image = x if x.ndim == 4 else op.reshape(x, (1, *x.shape[:2], product(x.shape[2:])))
    size, stride = b.random.choice((1, 2, 3)), b.random.choice((1, 1, 2))
    weight = b.like((b.random.choice((3, 8, 20)), image.shape[1], size, size), x.dtype)
    return op.nn.conv2d(image, weight, strides=stride, padding=b.random.choice((0, 1)))


@move(1, rank=1)
def convolve_channels_last(b, x):
    """3 x 3 on enough channels for Winograd's kernels, and on values whose transforms are exact."""
    inputs, outputs = b.random.choices((16, 17, 24, 32, 40, 67, 140), k=2)
    sides = b.random.choices([*range(4, 12), *b.symbols * b.symbolic], k=2)
    images = b.fresh((*b.shape(1, (*sides, max(inputs, outputs))), *sides, inputs), x.dtype)
    images = images * op.sign(op.sum(x)) if b.chance(0.5) else images
    weight = b.fresh((outputs, inputs, 3, 3), x.dtype)
    y = op.nn.conv2d(images, weight, padding=b.random.choice((0, 1, 1, 2)), data_layout="NHWC")
    return binary(b, y) if b.chance(0.5) else y


@move(3, rank=2)
def dense(b, x):
    (width,) = b.shape(1, max(x.shape[:-1], x.shape[-1:], key=b.elements))
    y = x @ b.like((x.shape[-1], width), x.dtype) + b.like((width,), x.dtype)
    return op.nn.relu(y) if b.chance(0.5) else y


@move(1, rank=2)
def attend(b, x):
    """Attention and the logits' logsumexp, which have kernels of their own."""
    (keys,) = b.shape(1, max(x.shape[:-1], x.shape[-1:], key=b.elements))
    if x.ndim == 2 and b.chance(0.5):
        if b.chance(0.2) and max(b.elements(x.shape[:1]), b.elements((keys,))) <= 300:
            more = b.random.choice((1024, 1541, 2100))  # from which tasks share out the features
            x = op.concat([x, b.like((x.shape[0], more), x.dtype)], 1)
        bias = b.like((keys,), x.dtype) if b.chance(0.5) else None
        weight, rounded = b.like((keys, x.shape[1]), x.dtype), b.chance(0.3)
        y = op.nn.linear_logsumexp(x * 0.25, weight, bias, rounded, keep=b.chance(0.5))
        return y * y if b.chance(0.3) else y  # then its gradient waits for its value
    q = op.reshape(x, (product(x.shape[:-3]), *(*x.shape[-3:-1], 1)[:2], x.shape[-1]))
    if b.chance(0.1):
        q = op.sum(q, -1, keepdims=True)
    batch, queries, heads, width = q.shape
    is_affordable = b.elements((batch, heads, queries, queries)) <= 1 << 24  # for the reference
    keys = queries if b.chance(0.4) and is_affordable else keys
    shared = 1 if b.chance(0.2) else heads
    k, v = (
        b.like((batch, keys, shared, size), x.dtype)
        for size in (width, b.random.choice((width, width, 5, 1)))
    )
    bias = b.like((1, shared, queries, keys), x.dtype) if b.chance(0.3) else None
    mask = b.random.choice((None, "TopLeft", "BottomRight"))
    return op.nn.attention(q, k, v, bias, scale=0.125, causal_mask=mask)


def _positions(b, shape):
    """Indices, which may be out of range: data, or arithmetic on a count."""
    if len(shape) == 1 and b.chance(0.3):
        return op.iota(shape[0]) * b.random.choice((1, 1, 2, -1)) + b.random.choice((0, 0, 3))
    return b.fresh(shape, b.random.choice(("int32", "int64"))) * b.random.choice((1, 1, 7))


def _indices(b, x):
    count = b.random.randint(1, min(x.ndim, 2))
    shape = b.shape(b.random.choice((0, 1, 1, 1, 2)), x.shape[count:])
    if b.chance(0.3):
        shape = x.shape[:1]
    return [_positions(b, shape) for _ in range(count)]


@move(3, rank=1)
def gather(b, x):
    if b.chance(0.7):
        return op.gather(x, _indices(b, x))
    axis = _axis(b, x)
    indices = b.fresh(b.shape(1), "int64")
    if b.chance(0.8):  # else the check may fail, and then nothing may change
        indices = op.mod(indices, op.dim_value(dim_max(x.shape[axis], 1)))
    return op.take(x, indices, axis)


@move(3, rank=1)
def scatter(b, x):
    indices = _indices(b, x)
    selected = op.gather(x, indices)
    updates = selected if b.chance(0.2) else b.like(selected.shape, x.dtype)
    return op.scatter(x, indices, updates, b.random.choice(("add", "add", "max", "min")))
