"""Writing sequential loops statement by statement, for algorithms such as a sort."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradsmith.ir import Dim, Shape
from gradsmith.ir.dims import Counter, Symbol
from gradsmith.loops.nests import when
from gradsmith.loops.scalars import (
    Computed,
    Index,
    Load,
    Local,
    Scalar,
    as_index,
    index_value,
    number,
)
from gradsmith.loops.statements import Assign, For, Let, Statement, Store


class Elements(NamedTuple):
    """An array as loops see it: `array(*at)` is an element."""

    shape: Shape
    dtype: str
    read: Callable[[Index], Scalar]

    def __call__(self, *at: Dim) -> Scalar:
        return self.read(at)


class LoopWriter:
    """Collects statements in `body`. They are among those that a script can spell.

    `fresh` makes a name unique, and `array(name, dtype, shape)` gives memory that holds nothing
    yet. With several `lanes`, as many problems are solved in step: a `variable` then has a value
    for each, and loops, conditions and `index` may depend on sizes and `counter`s alone.
    """

    def __init__(
        self,
        fresh: Callable[[str], str],
        array: Callable[[str, str, Shape], Elements],
        lanes: int = 1,
    ) -> None:
        self.body: list[Statement] = []
        self.array, self._fresh, self._lanes = array, fresh, lanes

    @contextmanager
    def loop(self, name: str, stop: Dim, start: Dim = 0) -> Iterator[Dim]:
        counter, outer, self.body = Counter(self._fresh(name), stop), self.body, []
        yield counter.dim
        self.body = [*outer, For(counter, start, stop, tuple(self.body))]

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        outer, self.body = self.body, []
        yield
        self.body = outer + when(condition, tuple(self.body))

    def set(self, target: Scalar, value: Scalar | float) -> None:
        """Assign to a variable, a counter or an element."""
        value = value if isinstance(value, Scalar) else number(value, target.dtype)
        if isinstance(target, Local):
            self.body.append(Assign(target, value))
        else:
            assert isinstance(target, Load)
            self.body.append(Store(target.buffer, target.index, value))

    def variable(self, name: str, value: Scalar) -> Scalar:
        local = Local(self._fresh(name), value.dtype, self._lanes)
        self.set(local, value)
        return local

    def counter(self, name: str, value: Dim) -> Scalar:
        """An int64 variable that is the same in every lane."""
        local = Local(self._fresh(name), "int64", 1)
        self.set(local, index_value(value))
        return local

    def index(self, name: str, value: Scalar) -> Dim:
        """The present value of an int64, which is at least zero, as an index."""
        symbol = Symbol(self._fresh(name))
        self.body.append(Let(symbol, Computed(value).dim))
        return symbol.dim

    def position(self, name: str, value: Scalar) -> Dim:
        """An `index` that may differ from lane to lane, and so serves only to address elements."""
        return self.index(name, value) if self._lanes == 1 else as_index(self.variable(name, value))
