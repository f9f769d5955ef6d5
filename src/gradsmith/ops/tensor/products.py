"""Matrix products and einsum, as calls of `contract`."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dims import provably_equal
from gradsmith.ir.dtypes import as_dtype, compute_dtype, is_float, itemsize
from gradsmith.ir.types import broadcast_shapes, same_shape
from gradsmith.ops.attributes import Operand, Operands, text
from gradsmith.ops.composite import composite
from gradsmith.ops.primitive import NUMBERS, common_dtype
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.contraction import LETTERS, contract
from gradsmith.ops.primitives.indexed import gather
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.tensor.shapes import permuted, positions, reshaped

OutDType = Annotated[Any, lambda value, _: "" if value in ("", None, "void") else as_dtype(value)]


class _Term(NamedTuple):
    """A tensor, and a letter for each of its axes."""

    x: Expr
    letters: str

    def without_stretched(self, sizes: dict[str, Dim]) -> "_Term":
        """Drop the axes that broadcast, so that `contract` shares the operand along them."""
        axes = zip(self.letters, self.x.shape, strict=True)
        kept = [(letter, size) for letter, size in axes if size != 1 or sizes[letter] == 1]
        return _Term(reshaped(self.x, [size for _, size in kept]), "".join(c for c, _ in kept))

    def diagonal(self) -> "_Term":
        """Merge the axes that share a letter."""
        sizes = dict(zip(self.letters, self.x.shape, strict=True))
        if len(sizes) == len(self.letters):
            return self
        letters, shape = "".join(sizes), list(sizes.values())
        places = [positions(shape, letters.index(letter)) for letter in self.letters]
        return _Term(gather(self.x, places), letters)

    def summed_to(self, wanted: str) -> "_Term":
        """Sum over the letters that are not `wanted`."""
        axes = [axis for axis, letter in enumerate(self.letters) if letter not in wanted]
        letters = "".join(letter for letter in self.letters if letter in wanted)
        return _Term(reduce_sum(self.x, axes) if axes else self.x, letters)

    def times(self, other: "_Term", letters: str) -> "_Term":
        subscripts = f"{self.letters},{other.letters}->{letters}"
        return _Term(contract(self.x, other.x, subscripts), letters)


def _working_dtype(operands: Sequence[Expr], out_dtype: str) -> str:
    """The dtype to multiply in: one that loses nothing of the operands or the result."""
    if not out_dtype:
        return common_dtype(operands, NUMBERS)
    dtypes = {out_dtype, *(x.dtype for x in operands)}
    if len(dtypes) > 1:
        dtypes = {compute_dtype(dtype) for dtype in dtypes}
    return max(sorted(dtypes), key=lambda dtype: (is_float(dtype), itemsize(dtype)))


def _check_inner(a: Expr, b: Expr, axis: int, flipped_axis: int) -> None:
    """Require the last axis of `a` to agree with `axis` of `b`."""
    if not a.ndim or not b.ndim:
        raise ShapeError(f"cannot multiply {a.type} by {b.type}", hint="for a scalar, use multiply")
    columns, rows = a.shape[-1], b.shape[axis if b.ndim > 1 else 0]
    if not provably_equal(columns, rows):
        flipped = b.ndim > 1 and provably_equal(columns, b.shape[flipped_axis])
        raise ShapeError(
            f"cannot multiply {a.type} by {b.type}: {columns} columns against {rows}"
            + (" rows" if axis == -2 else " input features"),
            hint="the right operand would fit if transposed" if flipped else None,
        )


@composite
def matmul(x1: Operand, x2: Operand, out_dtype: OutDType = "") -> Expr:
    """NumPy's `x1 @ x2`: leading axes broadcast, and either operand may be a vector."""
    _check_inner(x1, x2, -2, -1)
    try:
        batch = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    except ShapeError as error:
        raise ShapeError(f"cannot multiply {x1.type} by {x2.type}: {error.message}") from None
    dtype, leading = _working_dtype([x1, x2], out_dtype), LETTERS[3 : 3 + len(batch)]
    first, second = (leading + "ab")[-x1.ndim :], (leading + "bc")[-x2.ndim :]
    second = second if x2.ndim > 1 else "b"
    sizes = dict(zip(first + second + leading, x1.shape + x2.shape + batch, strict=True))
    left = _Term(as_dtype_of(x1, dtype), first).without_stretched(sizes)
    right = _Term(as_dtype_of(x2, dtype), second).without_stretched(sizes)
    result = leading + "a" * (x1.ndim > 1) + "c" * (x2.ndim > 1)
    return as_dtype_of(left.times(right, result).x, out_dtype or dtype)


@composite
def linear(
    data: Operand, weight: Operand, bias: Operand | None = None, out_dtype: OutDType = ""
) -> Expr:
    """`data @ weight.T + bias`, for a weight of shape (out, in) or (in,)."""
    if weight.ndim > 2:
        raise ShapeError(f"the weight must have the shape (out, in) or (in,), not {weight.type}")
    _check_inner(data, weight, -1, 0)
    dtype = _working_dtype([x for x in (data, weight, bias) if x is not None], out_dtype)
    working = dtype if bias is None else compute_dtype(dtype)  # so that halves round once
    leading, outputs = LETTERS[2 : data.ndim + 1], "b" * (weight.ndim - 1)
    subscripts = f"{leading}a,{outputs}a->{leading}{outputs}"
    y = contract(as_dtype_of(data, working), as_dtype_of(weight, working), subscripts)
    if bias is not None:
        pairs = zip(bias.shape[::-1], y.shape[::-1], strict=False)
        if bias.ndim > y.ndim or not all(n == 1 or provably_equal(n, size) for n, size in pairs):
            raise ShapeError(f"cannot add the bias {bias.type} to the product {y.type}")
        y = y + as_dtype_of(bias, working)
    return as_dtype_of(y, out_dtype or dtype)


def _spell_out(subscripts: str, operands: Sequence[Expr]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with unused letters for the ellipsis."""
    term = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
    if not re.fullmatch(rf"{term}(,{term})*(->{term})?", subscripts):
        raise InvalidValueError(f"{subscripts!r} is not of the form 'ij,jk->ik'")
    inputs, arrow, output = subscripts.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise InvalidValueError(f"{subscripts!r} takes {len(terms)} operands, not {len(operands)}")
    spare = "".join(letter for letter in LETTERS if letter not in subscripts)
    spelled, widest = [], 0
    for each, x in zip(terms, operands, strict=True):
        hidden = x.ndim - len(each.replace("...", ""))
        if not 0 <= hidden <= (len(spare) if "..." in each else 0):
            raise ShapeError(f"{each!r} does not fit the rank of {x.type}")
        spelled.append(each.replace("...", spare[:hidden][::-1]))
        widest = max(widest, hidden)
    if not arrow:
        counts = Counter(inputs)
        output = "..." + "".join(sorted(c for c in counts if c.isalpha() and counts[c] == 1))
    output = output.replace("...", spare[:widest][::-1])
    if len(set(output)) != len(output) or not set(output) <= set("".join(spelled)):
        raise InvalidValueError(
            f"the result of {subscripts!r} must use operands' letters, once each"
        )
    return spelled, output


def _letter_sizes(terms: Sequence[_Term]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    sources: dict[str, Expr] = {}
    for x, letters in terms:
        for letter, size in zip(letters, x.shape, strict=True):
            if not same_shape((size,), (first := x.shape[letters.index(letter)],)):
                raise ShapeError(f"{x.type} has no diagonal {letter!r}: {first} against {size}")
            if sizes.get(letter, 1) == 1:
                sizes[letter], sources[letter] = size, x
            elif size != 1 and not provably_equal(size, sizes[letter]):
                raise ShapeError(
                    f"cannot contract {sources[letter].type} and {x.type}: "
                    f"{sizes[letter]} against {size}"
                )
    return sizes


@composite(widen=True)
def einsum(
    operands: Operands,
    subscripts: Annotated[Any, lambda value, _: text(value).replace(" ", "")],
) -> Expr:
    """NumPy's einsum, with ellipses and repeated letters. Operands are taken from left to right."""
    spelled, output = _spell_out(subscripts, operands)
    common_dtype(operands, NUMBERS)
    terms = [_Term(*pair) for pair in zip(operands, spelled, strict=True)]
    sizes = _letter_sizes(terms)
    total, *rest = (term.diagonal().without_stretched(sizes) for term in terms)
    last_use = {letter: place for place, term in enumerate(rest, 1) for letter in term.letters}
    for place, term in enumerate(rest, 1):
        needed = output + "".join(letter for letter in last_use if last_use[letter] > place)
        total, term = total.summed_to(needed + term.letters), term.summed_to(needed + total.letters)
        kept = (c for c in dict.fromkeys(total.letters + term.letters) if c in needed)
        total = total.times(term, "".join(kept) if place < len(rest) else output)
    total = total.summed_to(output)
    return permuted(total.x, [total.letters.index(letter) for letter in output])
