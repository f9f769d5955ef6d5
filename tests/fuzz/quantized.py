"""A move that multiplies by a quantized matrix, which is decoded as it is packed."""

import gradsmith as gs
from gradsmith.ops.primitives.quantized import stored_shapes
from tests.fuzz.moves import move

op = gs.op


@move(2, rank=2)
def quantized_product(b, x):
    depth, (width,) = x.shape[-1], b.shape(1, max(x.shape[:-1], x.shape[-1:], key=b.elements))
    is_linear = not isinstance(width, int) or b.chance(0.6)
    shape, dtype = (
        (width, depth) if is_linear else (depth, width),
        b.random.choice(("int8", "uint8")),
    )
    codes, scales = map(b.fresh, stored_shapes(shape, dtype), (dtype, "bfloat16"))
    weight = op.dequantize(codes, op.stop_gradient(scales), shape[-1])
    return op.matmul(x.astype("float32"), op.permute_dims(weight) if is_linear else weight)
