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


def check_text(text: str) -> None:
    """Refuse what would cost Python's own parser too much time or memory."""
    if len(text) > MOST_CHARACTERS:
        raise beyond("the script has too many characters", MOST_CHARACTERS)
    if text.count("\n") > MOST_LINES:
        raise beyond("the script has too many lines", MOST_LINES)
    code, position = 0, 0
    while code + len(text) - position > MOST_CODE_CHARACTERS:
        # Looking no further than the limit keeps a refusal quick.
        data = _DATA.search(text, position, position + MOST_CODE_CHARACTERS + 256)
        code += data.start() - position if data else 0
        if data is None or code > MOST_CODE_CHARACTERS:
            raise beyond("the script has too many characters of code", MOST_CODE_CHARACTERS)
        position = next(_DIGITS.finditer(text, data.end())).end()
    if sum(map(text.count, _PUNCTUATION)) > MOST_PUNCTUATION:
        raise beyond("the script has too many brackets, commas and operators", MOST_PUNCTUATION)
    for found in _TEXTS.finditer(text):
        if found["formatted"]:  # Python 3.11 takes quadratic time over one
            line = text.count("\n", 0, found.start()) + 1
            raise ScriptError(f"a script cannot have an f-string, as line {line} does")


def check_dim(dim: Any) -> None:
    """Keep arithmetic on dimensions cheap. Values that are not dimensions pass."""
    if isinstance(dim, int) and dim.bit_length() > MOST_BITS:
        raise beyond("an integer has too many bits", MOST_BITS)
    if isinstance(dim, Poly):
        _check_polynomial(dim)


@lru_cache(maxsize=1024)
def _check_polynomial(dim: Poly) -> None:
    if len(dim.terms) > MOST_TERMS:
        raise beyond("a dimension has too many terms", MOST_TERMS)
    if len(dim.terms[0][0]) > HIGHEST_DEGREE:
        raise beyond("a dimension has too high a degree", HIGHEST_DEGREE)
    for _, count in dim.terms:
        check_dim(count)
    nested = [atom for atom in dim.variables if isinstance(atom, Quotient | Extremum)]
    if len(nested) > MOST_NESTED_DIMS:
        raise beyond("a dimension has too many of //, %, min and max", MOST_NESTED_DIMS)
    if any(len(atom.key) > LONGEST_DIM_KEY for atom in nested):
        raise beyond("a dimension takes too many characters to write", LONGEST_DIM_KEY)
    for atom in nested:
        for part in (
            (atom.numerator, atom.divisor) if isinstance(atom, Quotient) else (atom.a, atom.b)
        ):
            check_dim(part)


def check_shape(shape: Any) -> None:
    """`check_dim` of each entry, and of the product that an op may go on to take."""
    for dim in shape:
        check_dim(dim)
    if math.prod(len(dim.terms) for dim in shape if isinstance(dim, Poly)) > MOST_TERMS:
        raise beyond("the product of a shape has too many terms", MOST_TERMS)


class Budget:
    """Meters one parse. Values share parts, so a short text can describe an enormous one."""

    def __init__(self) -> None:
        self.bindings = self.passed = self.filled = 0
        self._measured: dict[int, tuple[Any, int, int]] = {}  # keeps its keys' objects alive

    def bind(self, count: int) -> None:
        self.bindings += count
        if self.bindings > MOST_BINDINGS:
            raise beyond("the script has too many bindings", MOST_BINDINGS)

    def fill(self, size: int) -> None:
        self.filled += size
        if self.filled > MOST_FILLED_BYTES:
            raise beyond("constants filled from one value take too many bytes", MOST_FILLED_BYTES)

    def pass_on(self, value: Any) -> None:
        """Pay for handing `value` to something that may look at all of it."""
        self.passed += self.measure(value)[0]
        if self.passed > MOST_ITEMS_PASSED:
            raise beyond("the script passes too many items to its calls", MOST_ITEMS_PASSED)

    def measure(self, value: Any) -> tuple[int, int]:
        """The items in `value` and how deeply they nest. Raises if it is beyond a limit."""
        if isinstance(value, Expr):
            value = value.type
        if isinstance(value, TensorType):
            if value.ndim > DEEPEST_VALUE:
                raise beyond("a tensor has too many axes", DEEPEST_VALUE)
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
        if items > MOST_ITEMS:
            raise beyond("a tuple holds too many items", MOST_ITEMS)
        if depth > DEEPEST_VALUE:
            raise beyond("tuples nest too deeply", DEEPEST_VALUE)
        return items, depth
