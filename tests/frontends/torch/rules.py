"""Models that steer their own gradients, for each way in. Each takes rows of 4 and gives rows."""

import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x

    @staticmethod
    def backward(ctx, dy):
        return -ctx.strength * dy, None


class Quantize(Function):
    @staticmethod
    def forward(x, levels=4):
        return (x * levels).round() / levels

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, dy):
        dx = dy.clone()
        dx[ctx.saved_tensors[0].abs() > 0.4] = 0
        return dx, None


class Several(Function):
    """Its results are a tensor that broadcasts, positions, a constant, and another tensor."""

    @staticmethod
    def forward(ctx, x, scale, ignored):
        constant, ctx.doubled = x.cos(), 2 * x
        ctx.mark_non_differentiable(constant)
        ctx.save_for_backward(scale)
        return x * scale + ignored, x.argmax(1), constant, x.sin()

    @staticmethod
    def backward(ctx, dy, positions, constant, dz):
        (scale,) = ctx.saved_tensors
        dscale = (dy * ctx.doubled).double() if ctx.needs_input_grad[1] else None
        return dy * scale + 3 * dz + constant, dscale, None


class Grow(Function):
    """Its backward reads its result, and is half the true one."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0] / 2


class Once(Function):
    forward = staticmethod(lambda ctx, x: x.tanh())
    backward = staticmethod(once_differentiable(lambda ctx, dy: dy * 0.7))


class Twice(Function):
    """Its backward is a Function too."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        return Reverse.apply(dy, 2.0) * Grow.apply(ctx.saved_tensors[0])


class Implicit(Function):
    """Its backward takes a gradient of its own."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sigmoid(), x, dy)


quantized = Quantize.apply  # taken from the class before any trace


class Steered(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(4, 4), nn.Linear(4, 3), middle
        self.scale, self.ignored = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def several(m, h):
    y, positions, constant, z = Several.apply(h, m.scale, m.ignored)
    return y * constant + z + positions[:, None]


def clip(gradient):
    return gradient.clamp(-0.02, 0.02)


def hook_after_use(m, h):
    y = h.tanh() + h * m.scale
    h.register_hook(clip)
    h.register_hook(lambda g: g * y.detach() * h)
    return y


def hook_on_a_copy(m, h):
    copy = h.clone()
    copy.register_hook(torch.neg)
    return copy.sin() + h


def hook_before_a_write(m, h):
    h.register_hook(clip)
    return h.mul_(3).tanh()


def removed_hook(m, h):
    h.register_hook(torch.neg).remove()
    return h


def hooks_of_weights():
    model = Steered(lambda m, h: h * m.scale + m.scale)
    model.scale.register_hook(clip)
    mask = torch.eye(4)
    model.first.weight.register_hook(lambda g: g * mask)
    return model


def hooks_of_modules():
    model = Steered(lambda m, h: m.bend(h) + h)
    model.bend = nn.Tanh()
    model.bend.register_full_backward_hook(lambda _, dx, dy: (dx[0] + dy[0].clamp(min=0),))
    model.bend.register_full_backward_pre_hook(lambda _, dy: (dy[0] * 3,))
    model.last.register_full_backward_hook(lambda _, dx, dy: (clip(dx[0]),))
    return model


FUNCTIONS = {
    "reversal": lambda m, h: Reverse.apply(h, 0.3).tanh() + h,
    "setup_context": lambda m, h: quantized(h) @ Quantize.apply(m.first.weight, 8),
    "several": several,
    "saved output": lambda m, h: Grow.apply(h),
    "once": lambda m, h: Once.apply(h).relu_(),
}
HOOKS = (hook_after_use, hook_on_a_copy, hook_before_a_write, removed_hook)
MIDDLES = FUNCTIONS | {each.__name__: each for each in HOOKS}
MIDDLES["inner gradient"] = lambda m, h: Implicit.apply(h)
MODELS = {name: lambda middle=middle: Steered(middle) for name, middle in MIDDLES.items()}
MODELS |= {each.__name__: each for each in (hooks_of_weights, hooks_of_modules)}
SECOND_ORDER = {
    "saved output": FUNCTIONS["saved output"],
    "nested": lambda m, h: Twice.apply(h),
    "hook": lambda m, h: (h.register_hook(lambda g: g.tanh() * m.scale), h.sin())[1],
}
