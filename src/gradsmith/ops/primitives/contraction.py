"""The one contraction behind matmul, einsum, convolution and all their gradients."""

import re
from abc import abstractmethod
from typing import Any

import numpy as np

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Array, Dim, Expr, TensorType
from gradsmith.ir.dims import product, provably_equal
from gradsmith.loops.scalars import Index, Scalar
from gradsmith.ops.attributes import Operand, Text
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import NUMBERS, Gradients, Primitive, Reader, Rules, common_dtype
from gradsmith.ops.primitives.arithmetic import multiply
from gradsmith.ops.primitives.views import permute_dims, reshape

LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


class Product(Rules):
    """Sums of products of elements of `x1` and `x2`."""

    kind = Kind.CONTRACT
    x1: Operand
    x2: Operand

    @abstractmethod
    def multiplications(self) -> Dim: ...


class Contract(Product):
    """A two-operand einsum such as "mk,kn->mn", in which every letter is in two or three terms.

    It is fastest when the result's last axes belong to one operand and are contiguous in it.
    """

    subscripts: Text

    def terms(self) -> list[str]:
        return re.split(",|->", self.subscripts)

    def sizes(self) -> dict[str, Dim]:
        first, second, _ = self.terms()
        return dict(zip(second + first, self.x2.shape + self.x1.shape, strict=True))

    def multiplications(self) -> Dim:
        return product(self.sizes().values())

    def summed(self) -> str:
        first, _, result = self.terms()
        return "".join(letter for letter in first if letter not in result)

    def infer(self) -> TensorType:
        terms = self.terms()
        letters = dict.fromkeys("".join(terms))
        if (
            not re.fullmatch("[a-zA-Z]*,[a-zA-Z]*->[a-zA-Z]*", self.subscripts)
            or any(len(set(term)) != len(term) for term in terms)
            or any(sum(letter in term for term in terms) < 2 for letter in letters)
        ):
            raise InvalidValueError(f"{self.subscripts!r} is not a plain contraction")
        operands = f"{self.x1.type} and {self.x2.type}"
        if (len(terms[0]), len(terms[1])) != (self.x1.ndim, self.x2.ndim):
            raise ShapeError(f"{self.subscripts!r} does not fit the ranks of {operands}")
        sizes = self.sizes()
        for letter, size in zip(terms[1], self.x2.shape, strict=True):
            if not provably_equal(size, sizes[letter]):
                raise ShapeError(f"cannot contract {operands}: {sizes[letter]} against {size}")
        self.subscripts = self.subscripts.translate(
            dict(zip(map(ord, letters), LETTERS, strict=False))
        )
        return TensorType([sizes[letter] for letter in terms[2]], common_dtype(self.args, NUMBERS))

    def reference(self, a: Array, b: Array) -> Any:
        exact = np.float64 if a.dtype.kind == "f" else a.dtype
        return np.einsum(self.subscripts, a.astype(exact), b.astype(exact), optimize=a.size > 4096)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        first, second, result = self.terms()
        return (
            contract(dy, self.x2, f"{result},{second}->{first}"),
            contract(self.x1, dy, f"{first},{result}->{second}"),
        )

    def simplified(self) -> Expr | None:
        """With nothing to sum it is a plain product, which need not be stored."""
        if self.summed():
            return None
        (*operands, result), sizes = self.terms(), self.sizes()
        factors = []
        for x, term in zip(self.args, operands, strict=True):
            in_order = permute_dims(x, [term.index(c) for c in result if c in term])
            factors.append(reshape(in_order, [sizes[c] if c in term else 1 for c in result]))
        return multiply(*factors)

    def factors(self, at: Index, over: Index, a: Reader, b: Reader) -> tuple[Scalar, Scalar]:
        """The two factors of term `over` of element `at`."""
        first, second, result = self.terms()
        index = dict(zip(result + self.summed(), at + over, strict=True))
        return a(tuple(index[c] for c in first)), b(tuple(index[c] for c in second))


contract = Primitive("contract", Contract)
