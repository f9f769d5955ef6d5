"""The functions that need a loop, as LLVM IR for one lane.

They work on integers, so they are exact whether subnormals are flushed or not. They are called for
every lane of a vector if one needs it, so they must end, and stay in bounds, for any argument.
"""

import math

from gradsmith.codegen.math.coefficients import TURNS_PER_RADIAN
from gradsmith.codegen.math.floats import FORMATS, magnitude_bits
from gradsmith.codegen.text import TYPES, literal
from gradsmith.loops.scalars import Scalar, apply, guarded


def _double(value: float) -> str:
    return literal(value, "double").name


def _fold_angle() -> str:
    """`fold_angle(x, quarters)`: the least angle with the sine of `x + quarters * pi / 2`.

    This is the reduction of Payne and Hanek. `x` is an integer of 60 bits times a power of 256,
    which picks the 24 bytes of `1 / (2 pi)` that matter to the fraction of a turn: those above give
    whole turns. An `x` that is below 2^20 or not finite is returned as it is.
    """
    table = int(TURNS_PER_RADIAN * 2**1216).to_bytes(156, "little")
    spelled = table.hex("\\")
    return f"""
@turns_per_radian = private constant [{len(table)} x i8] c"\\{spelled}"
define internal double @fold_angle(double %x, i32 %quarters) #0 {{
start:
  %bits = bitcast double %x to i64
  %top = lshr i64 %bits, 52
  %field = and i64 %top, 2047
  %excess = sub i64 %field, {1023 + 20}
  %large = icmp ult i64 %excess, {1024 - 20}
  br i1 %large, label %look_up, label %unchanged
unchanged:
  ret double %x
look_up:
  %fraction = and i64 %bits, {2**52 - 1}
  %significand = or i64 %fraction, {2**52}
  %exponent = sub i64 %field, {1023 + 52}
  %spare = and i64 %exponent, 7
  %integer = shl i64 %significand, %spare
  %bytes = ashr i64 %exponent, 3
  %offset = sub i64 {(1216 - 192) // 8}, %bytes
  %place = getelementptr i8, ptr @turns_per_radian, i64 %offset
  %window = load i192, ptr %place, align 1
  br label %multiply
multiply:  ; bit by bit, since a wide product is a library call on some targets
  %left = phi i64 [%integer, %look_up], [%left.next, %multiply]
  %term = phi i192 [%window, %look_up], [%term.next, %multiply]
  %sum = phi i192 [0, %look_up], [%sum.next, %multiply]
  %bit = trunc i64 %left to i1
  %mask = sext i1 %bit to i192
  %addend = and i192 %term, %mask
  %sum.next = add i192 %sum, %addend
  %term.next = shl i192 %term, 1
  %left.next = lshr i64 %left, 1
  %more = icmp ne i64 %left.next, 0
  br i1 %more, label %multiply, label %fold
fold:
  %negative = icmp slt i64 %bits, 0
  %backward = sub i192 0, %sum.next
  %signed = select i1 %negative, i192 %backward, i192 %sum.next
  %count = zext i32 %quarters to i192
  %phase = shl i192 %count, 190
  %turns = add i192 %signed, %phase
  %ahead = add i192 %turns, {2**190}
  %far_side = icmp slt i192 %ahead, 0
  %mirrored = sub i192 {-(2**191)}, %turns
  %folded = select i1 %far_side, i192 %mirrored, i192 %turns
  %high.wide = ashr i192 %folded, {192 - 53}
  %high.bits = trunc i192 %high.wide to i64
  %middle.wide = lshr i192 %folded, {192 - 106}
  %middle.word = trunc i192 %middle.wide to i64
  %middle.bits = and i64 %middle.word, {2**53 - 1}
  %low.wide = lshr i192 %folded, {192 - 159}
  %low.word = trunc i192 %low.wide to i64
  %low.bits = and i64 %low.word, {2**53 - 1}
  %high = sitofp i64 %high.bits to double
  %middle = sitofp i64 %middle.bits to double
  %low = sitofp i64 %low.bits to double
  %high.scaled = fmul double %high, {_double(2.0**53)}
  %upper = fadd double %high.scaled, %middle
  %low.scaled = fmul double %low, {_double(2.0**-53)}
  %total = fadd double %upper, %low.scaled
  %angle = fmul double %total, {_double(math.tau * 2.0**-106)}
  ret double %angle
}}"""


def _fmod(dtype: str) -> str:
    """Long division of the significands. It gives NaN unless `0 < |b| <= |a| < inf`."""
    form, real = FORMATS[dtype], TYPES[dtype]
    word, fraction, room = TYPES[form.integer], form.fraction, form.width - form.fraction - 1
    unpacked = "".join(
        f"""
  %{x}.bits = bitcast {real} %{x} to {word}
  %{x}.size = and {word} %{x}.bits, {~form.sign}
  %{x}.field = lshr {word} %{x}.size, {fraction}
  %{x}.normal = icmp ne {word} %{x}.field, 0
  %{x}.lead = zext i1 %{x}.normal to {word}
  %{x}.scale = sub {word} %{x}.field, %{x}.lead
  %{x}.base = shl {word} %{x}.scale, {fraction}
  %{x}.digits = sub {word} %{x}.size, %{x}.base"""
        for x in "ab"
    )
    return f"""
define internal {real} @fmod_{dtype}({real} %a, {real} %b) #0 {{
start:{unpacked}
  %finite = icmp ult {word} %a.size, {form.infinity}
  %b.below = sub {word} %b.size, 1
  %divides = icmp ult {word} %b.below, %a.size
  %defined = and i1 %finite, %divides
  %distance = sub {word} %a.scale, %b.scale
  br i1 %defined, label %divide, label %undefined
undefined:
  ret {real} {_double(math.nan)}
divide:
  %gap = phi {word} [%distance, %start], [%gap.next, %divide]
  %dividend = phi {word} [%a.digits, %start], [%rest, %divide]
  %more = icmp ugt {word} %gap, {room}
  %step = select i1 %more, {word} {room}, {word} %gap
  %shifted = shl {word} %dividend, %step
  %rest = urem {word} %shifted, %b.digits
  %gap.next = sub {word} %gap, %step
  br i1 %more, label %divide, label %pack
pack:
  %whole = sitofp {word} %rest to {real}
  %whole.bits = bitcast {real} %whole to {word}
  %unscaled = sub {word} %whole.bits, {form.power_of_two(fraction - 1)}
  %normal.bits = add {word} %unscaled, %b.base
  %is_normal = icmp sge {word} %normal.bits, {1 << fraction}
  %subnormal.bits = shl {word} %rest, %b.scale
  %nonzero.bits = select i1 %is_normal, {word} %normal.bits, {word} %subnormal.bits
  %is_zero = icmp eq {word} %rest, 0
  %size = select i1 %is_zero, {word} 0, {word} %nonzero.bits
  %sign = and {word} %a.bits, {form.sign}
  %bits = or {word} %size, %sign
  %result = bitcast {word} %bits to {real}
  ret {real} %result
}}"""


def _sqrt(dtype: str) -> str:
    """One bit at a time, with one more to round by. No root lies halfway between two floats."""
    form, real = FORMATS[dtype], TYPES[dtype]
    word, fraction = TYPES[form.integer], form.fraction
    return f"""
define internal {real} @sqrt_{dtype}({real} %x) #0 {{
start:
  %bits = bitcast {real} %x to {word}
  %below = sub {word} %bits, 1
  %ordinary = icmp ult {word} %below, {form.infinity - 1}
  br i1 %ordinary, label %normalize, label %special
special:
  %negative = icmp ugt {word} %bits, {form.sign}
  %answer = select i1 %negative, {real} {_double(math.nan)}, {real} %x
  ret {real} %answer
normalize:
  %normal = phi {word} [%bits, %start], [%doubled, %normalize]
  %bias = phi {word} [{form.bias}, %start], [%bias.next, %normalize]
  %doubled = shl {word} %normal, 1
  %bias.next = sub {word} %bias, 1
  %subnormal = icmp ult {word} %normal, {1 << fraction}
  br i1 %subnormal, label %normalize, label %unpack
unpack:
  %field = lshr {word} %normal, {fraction}
  %fields = add {word} %field, %bias
  %fraction = and {word} %normal, {(1 << fraction) - 1}
  %significand = or {word} %fraction, {1 << fraction}
  %odd = and {word} %fields, 1
  %shift = add {word} %odd, 1
  %square = shl {word} %significand, %shift
  br label %digit
digit:
  %bit = phi {word} [{2 << fraction}, %unpack], [%bit.next, %digit]
  %rest = phi {word} [%square, %unpack], [%rest.next, %digit]
  %root = phi {word} [0, %unpack], [%root.next, %digit]
  %trial = or {word} %root, %bit
  %growth = add {word} %root, %trial
  %fits = icmp ule {word} %growth, %rest
  %taken = select i1 %fits, {word} %growth, {word} 0
  %left = sub {word} %rest, %taken
  %rest.next = shl {word} %left, 1
  %root.next = select i1 %fits, {word} %trial, {word} %root
  %bit.next = lshr {word} %bit, 1
  %more = icmp ne {word} %bit.next, 0
  br i1 %more, label %digit, label %pack
pack:
  %raised = add {word} %root.next, 1
  %rounded = lshr {word} %raised, 1
  %half = lshr {word} %fields, 1
  %scale = sub {word} %half, 1
  %base = shl {word} %scale, {fraction}
  %result.bits = add {word} %base, %rounded
  %result = bitcast {word} %result.bits to {real}
  ret {real} %result
}}"""


ROUTINES = {
    "fold_angle": _fold_angle(),
    **{f"fmod_{dtype}": _fmod(dtype) for dtype in FORMATS},
    **{f"sqrt_{dtype}": _sqrt(dtype) for dtype in FORMATS},
}


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """C's `fmod`, which is exact."""
    divides = (magnitude_bits(b) <= magnitude_bits(a)) | b.ne(b)
    return guarded(divides, apply(f"fmod_{a.dtype}", a, b), a)


def sqrt(x: Scalar) -> Scalar:
    return apply(f"sqrt_{x.dtype}", x)
