"""How large a script may be. Real models are far below every limit; docs/script.md lists them."""

import math
import re
from functools import lru_cache
from typing import Any

from gradsmith.errors import ScriptError
from gradsmith.ir import Expr, Poly, TensorType, TupleType
from gradsmith.ir.dims import Extremum, Quotient

MOST_CHARACTERS = 1 << 31
MOST_CODE_CHARACTERS = 1 << 25  # apart from the hexadecimal data of constants
MOST_LINES = 500_000
MOST_PUNCTUATION = 5_000_000  # bounds the syntax tree, which is what takes the memory
MOST_BINDINGS = 500_000
DEEPEST_EXPRESSION = 100
DEEPEST_VALUE = 64  # of nested tuples, and so also the highest rank
DEEPEST_CALLS = 32
MOST_ITEMS = 1 << 20  # in one nested tuple
MOST_ITEMS_PASSED = 1 << 23  # to all calls together
MOST_FILLED_BYTES = 1 << 30
MOST_TERMS = 256  # in a dimension, or in the product of a shape
HIGHEST_DEGREE = 32
MOST_NESTED_DIMS = 24  # quotients, minima and maxima in one dimension
LONGEST_DIM_KEY = 4096
MOST_BITS = 64

_PUNCTUATION = ",.;=([{+-*/%@&|^~<>"
_DATA = re.compile("(?<![0-9a-f])[0-9a-f]{256}")  # the start of a long run of digits
_DIGITS = re.compile("[0-9a-f]*")
# A comment, the start of an f-string, or any other string, closed or not.
_TEXTS = re.compile(
    r"""\#[^\n]*+ | (?P<formatted> \b (?i: fr? | rf ) ["'] )
    | "{3} (?: [^"\\]++ | \\. | "(?!"") )*+ (?: "{3} )? | " (?: [^"\\\n]++ | \\. )*+ "?
    | '{3} (?: [^'\\]++ | \\. | '(?!'') )*+ (?: '{3} )? | ' (?: [^'\\\n]++ | \\. )*+ '?""",
    re.VERBOSE | re.DOTALL,
)


def beyond(what: str, limit: int) -> ScriptError:
    return ScriptError(f"{what}: the limit is {limit:,}")


def at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise beyond(what, limit)


def check_text(text: str) -> None:
    """Refuse what would cost Python's own parser too much time or memory."""
    at_most(MOST_CHARACTERS, len(text), "the script has too many characters")
    at_most(MOST_LINES, text.count("\n"), "the script has too many lines")
    code, position = 0, 0
    while code + len(text) - position > MOST_CODE_CHARACTERS:
        # Looking no further than the limit keeps a refusal quick.
        data = _DATA.search(text, position, position + MOST_CODE_CHARACTERS + 256)
        code += data.start() - position if data else 0
        if data is None or code > MOST_CODE_CHARACTERS:
            raise beyond("the script has too many characters of code", MOST_CODE_CHARACTERS)
        position = next(_DIGITS.finditer(text, data.end())).end()
    marks = sum(map(text.count, _PUNCTUATION))
    at_most(MOST_PUNCTUATION, marks, "the script has too many brackets, commas and operators")
    for found in _TEXTS.finditer(text):
        if found["formatted"]:  # Python 3.11 takes quadratic time over one
            line = text.count("\n", 0, found.start()) + 1
            raise ScriptError(f"a script cannot have an f-string, as line {line} does")


def check_dim(dim: Any) -> None:
    """Keep arithmetic on dimensions cheap. Values that are not dimensions pass."""
    if isinstance(dim, int):
        at_most(MOST_BITS, dim.bit_length(), "an integer has too many bits")
    if isinstance(dim, Poly):
        _check_polynomial(dim)


@lru_cache(maxsize=1024)
def _check_polynomial(dim: Poly) -> None:
    at_most(MOST_TERMS, len(dim.terms), "a dimension has too many terms")
    at_most(HIGHEST_DEGREE, len(dim.terms[0][0]), "a dimension has too high a degree")
    for _, count in dim.terms:
        check_dim(count)
    nested = [atom for atom in dim.variables if isinstance(atom, Quotient | Extremum)]
    at_most(MOST_NESTED_DIMS, len(nested), "a dimension has too many of //, %, min and max")
    for atom in nested:
        at_most(LONGEST_DIM_KEY, len(atom.key), "a dimension takes too many characters to write")
        parts = (atom.numerator, atom.divisor) if isinstance(atom, Quotient) else (atom.a, atom.b)
        for part in parts:
            check_dim(part)


def check_shape(shape: Any) -> None:
    """`check_dim` of each entry, and of the product that an op may go on to take."""
    for dim in shape:
        check_dim(dim)
    terms = math.prod(len(dim.terms) for dim in shape if isinstance(dim, Poly))
    at_most(MOST_TERMS, terms, "the product of a shape has too many terms")


class Budget:
    """Meters one parse. Values share parts, so a short text can describe an enormous one."""

    def __init__(self) -> None:
        self.bindings = self.passed = self.filled = 0
        self._measured: dict[int, tuple[Any, int, int]] = {}  # keeps its keys' objects alive

    def bind(self, count: int) -> None:
        self.bindings += count
        at_most(MOST_BINDINGS, self.bindings, "the script has too many bindings")

    def fill(self, size: int) -> None:
        self.filled += size
        what = "constants filled from one value take too many bytes"
        at_most(MOST_FILLED_BYTES, self.filled, what)

    def pass_on(self, value: Any) -> None:
        """Pay for handing `value` to something that may look at all of it."""
        self.passed += self.measure(value)[0]
        at_most(MOST_ITEMS_PASSED, self.passed, "the script passes too many items to its calls")

    def measure(self, value: Any) -> tuple[int, int]:
        """The items in `value` and how deeply they nest. Raises if it is beyond a limit."""
        if isinstance(value, Expr):
            value = value.type
        if isinstance(value, TensorType):
            at_most(DEEPEST_VALUE, value.ndim, "a tensor has too many axes")
            check_shape(value.shape)
        if isinstance(value, TupleType | tuple | list | dict):
            if id(value) not in self._measured:
                self._measured[id(value)] = (value, *self._measure_parts(value))
            return self._measured[id(value)][1:]
        return (1 + len(value) // 64 if isinstance(value, str) else 1), 0

    def _measure_parts(self, value: Any) -> tuple[int, int]:
        parts = value.fields if isinstance(value, TupleType) else value
        items, depth = 1, 1
        for part in parts.values() if isinstance(parts, dict) else parts:
            count, below = self.measure(part)
            items, depth = items + count, max(depth, below + 1)
        at_most(MOST_ITEMS, items, "a tuple holds too many items")
        at_most(DEEPEST_VALUE, depth, "tuples nest too deeply")
        return items, depth
