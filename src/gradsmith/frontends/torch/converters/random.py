"""Random tensors. As in PyTorch, only gamma and Dirichlet draws have gradients."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.frontends import sampling
from gradsmith.frontends.torch.converters.registry import (
    Site,
    as_tensor,
    converts,
    op,
    refuse,
    stretched,
)
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dtypes import compute_dtype, finfo, is_float
from gradsmith.ops.nn.dropout import random_bits
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.tensor.ordering import after
from gradsmith.ops.tensor.shapes import reshaped

Sampler = Callable[..., Expr]

# PyTorch has no rule for the shapes of these, so a trace with symbolic sizes would stop at them.
_shape_rules = torch.library.Library("aten", "IMPL", "Meta")  # type: ignore[no-untyped-call]
for _name, _rule in {
    "_sample_dirichlet": lambda x, generator=None: torch.empty_like(x),
    "binomial": lambda count, chance, generator=None: count * chance,
}.items():
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_name}", "Meta"):
        _shape_rules.impl(_name, _rule)  # type: ignore[no-untyped-call]


def samples(*names: str, real: bool = False) -> Callable[[Sampler], Sampler]:
    """Register a sampler, which takes no keywords. One that is `real` cannot fill integers."""

    def register(sampler: Sampler) -> Sampler:
        @converts(*names)
        def converter(site: Site, *args: Any, generator: Any = None, **_: Any) -> Expr:
            _refuse_own(generator)
            refuse(real and not is_float(site.dtype), "of integers")
            return sampler(site, *map(_detached, args))

        return sampler

    return register


def _refuse_own(generator: Any) -> None:
    if generator is not None:
        raise UnsupportedError("with its own generator", hint="leave out generator=")


def _detached(x: Any) -> Any:
    return op.stop_gradient(x) if isinstance(x, Expr) and is_float(x.dtype) else x


def _parameters(*values: Any, dtype: str = "float64") -> tuple[Any, ...]:
    """Plain numbers if all of them are, and else tensors."""
    if all(isinstance(each, int | float) for each in values):
        return values
    return tuple(as_tensor(each, dtype) for each in values)


def _provided(valid: bool | Expr, message: str, draws: Expr) -> Expr:
    """`draws`, if `valid` holds everywhere. That is checked at once, or else in each call."""
    if isinstance(valid, Expr):
        return after(draws, check_domain(op.sum(op.logical_not(valid).astype("int64")), message))
    if not valid:
        raise InvalidValueError(message, hint="correct that argument")
    return draws


@samples("rand", "rand_like", real=True)
def rand(site: Site, *_: Any) -> Expr:
    return sampling.uniform(site.shape, site.dtype)


@samples("uniform", real=True)
def uniform(site: Site, x: Expr, low: Any, high: Any) -> Expr:
    low, high = _parameters(low, high)
    draws = sampling.uniform(site.shape, compute_dtype(site.dtype))
    draws = site.operand(draws * site.widened(high - low) + site.widened(low))
    draws = op.where(draws < site.operand(high), draws, site.operand(low))  # if it rounded up
    return _provided(low <= high, "uniform_ needs from <= to", draws)


@samples("bernoulli")
def bernoulli(site: Site, x: Expr, chance: Any = None) -> Expr:
    chance = x if chance is None else chance
    dtype = "float64" if getattr(chance, "dtype", None) == "float64" else "float32"
    (chance,) = _parameters(chance, dtype=dtype)
    draws = sampling.uniform(site.shape, dtype) < site.operand(chance, dtype)
    valid = (chance >= 0) & (chance <= 1)
    return _provided(valid, "bernoulli needs probabilities from 0 to 1", draws)


@samples("randn", "randn_like", real=True)
def randn(site: Site, *_: Any) -> Expr:
    return sampling.normal(site.shape, compute_dtype(site.dtype))


@samples("normal", real=True)
def normal(site: Site, mean: Any, deviation: Any, size: Any = None) -> Expr:
    (deviation,) = _parameters(deviation, dtype=compute_dtype(site.dtype))
    draws = randn(site) * site.widened(deviation) + site.widened(mean)
    return _provided(deviation >= 0, "normal needs std >= 0", draws)


@samples("normal.default", "normal_functional", real=True)
def fill_normal(site: Site, x: Expr, mean: Any, deviation: Any) -> Expr:
    return normal(site, mean, deviation)


@samples("log_normal", real=True)
def log_normal(site: Site, x: Expr, mean: Any, deviation: Any) -> Expr:
    (deviation,) = _parameters(deviation)
    draws = op.exp(randn(site) * site.widened(deviation) + site.widened(mean))
    return _provided(deviation > 0, "log_normal_ needs std > 0", draws)


@samples("exponential", real=True)
def exponential(site: Site, x: Expr, rate: Any) -> Expr:
    (rate,) = _parameters(rate)
    draws = sampling.exponential(site.shape) / rate
    return _provided(rate > 0, "exponential_ needs lambd > 0", draws)


@samples("cauchy", real=True)
def cauchy(site: Site, x: Expr, median: Any, scale: Any) -> Expr:
    median, scale = _parameters(median, scale)
    angle = (sampling.open_uniform(site.shape) - 0.5) * math.pi
    draws = op.sin(angle) / op.cos(angle) * scale + median
    return _provided(scale > 0, "cauchy_ needs sigma > 0", draws)


@samples("geometric")
def geometric(site: Site, x: Expr, chance: Any) -> Expr:
    (chance,) = _parameters(chance)
    draws = op.ceil(sampling.exponential(site.shape) / -op.log1p(-as_tensor(chance, "float64")))
    return _provided((chance > 0) & (chance < 1), "geometric_ needs 0 < p < 1", draws)


def _whole_numbers(dtype: str) -> tuple[int, int]:
    """The ends of the unbroken run of integers that `dtype` holds."""
    if is_float(dtype):
        return -(1 << sampling.significant_bits(dtype)), 1 << sampling.significant_bits(dtype)
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _integers(name: str, site: Site, *bounds: Any) -> Expr:
    """Draws for the bounds `(low, high)`, `(high,)` or `()`. By default `high` is the dtype's."""
    low, high = (0, *(bounds or [None]))[-2:]
    least, most = _whole_numbers(site.dtype)
    low, last = _parameters(low, most if high is None else high - 1, dtype="int64")
    if isinstance(low, Expr):
        draws = random_bits(site.shape) % op.maximum(last - low + 1, 1) + low
    else:
        draws = sampling.integers(site.shape, low, max(low, last))
    valid = low <= last if is_float(site.dtype) else (low <= last) & (low >= least) & (last <= most)
    return _provided(valid, f"{name} needs low < high, within the range of {site.dtype}", draws)


@samples("randint")
def randint(site: Site, *bounds_and_size: Any) -> Expr:
    return _integers("randint", site, *bounds_and_size[:-1])


@samples("randint_like", "random")
def fill_integers(site: Site, x: Expr, *bounds: Any) -> Expr:
    return _integers("a draw of integers", site, *bounds)


@samples("randperm")
def randperm(site: Site, size: Dim) -> Expr:
    order = sampling.permutation(size)
    if site.dtype == "int64":
        return order
    most = _whole_numbers(site.dtype)[1] + 1
    return op.require(order, most - size, f"randperm in {site.dtype} needs n <= {most}")


@samples("multinomial")
def multinomial(site: Site, weights: Expr, count: Dim, replacement: bool) -> Expr:
    refuse(not is_float(weights.dtype), "of integer weights")
    weights = reshaped(as_tensor(weights, "float64"), (1, *weights.shape)[-2:])
    size = weights.shape[1]
    limits = {
        "num_samples >= 1": count - 1,
        "at most 2**24 categories": sampling.MOST_CATEGORIES - size,
    }
    if not replacement:
        limits["no more samples than categories, or replacement=True"] = size - count
    for rule, margin in limits.items():
        if isinstance(margin, int):
            weights = _provided(margin >= 0, f"multinomial needs {rule}", weights)
        else:
            weights = op.require(weights, margin, f"multinomial needs {rule}")
    draw = sampling.with_replacement if replacement or count == 1 else sampling.without_replacement
    valid = (weights >= 0) & (weights < math.inf) & (op.sum(weights, 1, True) > 0)
    message = "multinomial needs finite probabilities, none negative and not all 0 in any row"
    return _provided(valid, message, reshaped(draw(weights, count), site.shape))


def _log_gamma(concentration: Expr, generator: Any) -> Expr:
    _refuse_own(generator)
    draws = sampling.log_gamma(as_tensor(concentration, "float64"))
    return _provided(concentration >= 0, "a gamma draw needs a concentration >= 0", draws)


def _within(draws: Expr, low: float, high: float) -> Expr:
    """PyTorch keeps draws off the ends of their support, and leaves their gradients as they are."""
    return draws + op.stop_gradient(op.clip(draws, low, high) - draws)


@converts("_standard_gamma")
def gamma(site: Site, concentration: Expr, generator: Any) -> Expr:
    limits = finfo(site.dtype)
    return _within(op.exp(_log_gamma(concentration, generator)), float(limits.tiny), math.inf)


@converts("_sample_dirichlet")
def dirichlet(site: Site, concentration: Expr, generator: Any) -> Expr:
    limits = finfo(site.dtype)
    shares = op.nn.softmax(_log_gamma(concentration, generator), -1)
    return _within(shares, float(limits.tiny), 1 - float(limits.epsneg))


@converts("poisson")
def poisson(site: Site, rate: Expr, generator: Any) -> Expr:
    _refuse_own(generator)
    draws = sampling.poisson(as_tensor(_detached(rate), "float64"))
    return _provided((rate >= 0) & (rate < math.inf), "poisson needs finite rates >= 0", draws)


@converts("binomial")
def binomial(site: Site, count: Expr, chance: Expr, generator: Any) -> Expr:
    _refuse_own(generator)
    count, chance = (
        stretched(as_tensor(_detached(x), "float64"), site.shape) for x in (count, chance)
    )
    valid = (count >= 0) & (count < math.inf) & (chance >= 0) & (chance <= 1)
    message = "binomial needs finite counts >= 0 and probabilities from 0 to 1"
    return _provided(valid, message, sampling.binomial(count, chance))
