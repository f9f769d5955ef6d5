"""The LLVM instructions for each scalar op. No fast-math flag is ever set."""

from gradsmith.codegen.text import TYPES, FunctionText, Value, literal, suffix, vector_of
from gradsmith.ir.dtypes import BYTES, is_float

_FLOAT = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv",
    "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une",
}  # fmt: skip
_FLOAT_INTRINSICS = {
    "abs": "fabs", "fma": "fma", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil",
    "round": "roundeven",
}  # fmt: skip
_INTEGER = {
    "add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "xor": "xor",
    "shl": "shl", "shr": "lshr", "eq": "icmp eq", "ne": "icmp ne",
}  # fmt: skip
_DOTS = {4: "llvm.aarch64.neon.bfdot.v4f32.v8bf16", 16: "llvm.x86.avx512bf16.dpbf16ps.512"}


def instruction(text: FunctionText, op: str, source: str, result: str, args: list[Value]) -> Value:
    """`op` on `args`, whose dtype is `source`, giving the dtype `result`."""
    if op == "select":
        return text.select(*args)
    if op == "bitcast":
        return text.convert("bitcast", args[0], TYPES[result])
    if op == "cast":
        return _cast(text, args[0], source, result)
    if op.startswith("across_"):
        return _across(text, op.removeprefix("across_"), source, args[0])
    return _float(text, op, args) if is_float(source) else _integer(text, op, source, args)


def _float(text: FunctionText, op: str, args: list[Value]) -> Value:
    a, b = args[0], args[-1]
    if op in _FLOAT:
        return text.binary(_FLOAT[op], a, b)
    if op in _FLOAT_INTRINSICS:
        return text.intrinsic(_FLOAT_INTRINSICS[op], *args)
    if op == "neg":
        return text.compute(f"fneg {a}", a.element, a.lanes, a)
    if op == "dot_bfloat16":
        return _dot_bfloat16(text, *text.together(*args))
    if op == "to_float16":
        half = text.convert("fptrunc", a, "half")
        return text.resize(text.convert("bitcast", half, "i16"), "i32", signed=False)
    # This form is one instruction on x86, and passes on a NaN in `a`; one in `b` takes two more.
    beats = text.binary({"max": "fcmp ogt", "min": "fcmp olt"}[op], b, a)
    best = text.select(beats, b, a)
    is_number = b.name.startswith("0x") and (int(b.name, 16) & ~(1 << 63)) <= 0x7FF << 52
    return best if is_number else text.select(text.binary("fcmp uno", b, b), b, best)


def _dot_bfloat16(text: FunctionText, a: Value, b: Value, total: Value) -> Value:
    lanes, halves = total.lanes, 2 * total.lanes
    cast = vector_of("bfloat", halves)
    pairs = [text.compute(f"bitcast {x} to {cast}", "bfloat", halves, x) for x in (a, b)]
    line = text.call_text(_DOTS[lanes], total.type, total, *pairs)
    return text.compute(line, total.element, lanes, total, *pairs)


def _integer(text: FunctionText, op: str, dtype: str, args: list[Value]) -> Value:
    a, b = args[0], args[-1]
    sign = "u" if dtype in ("uint8", "bool") else "s"
    zero = literal(0, a.element)
    if op in _INTEGER:
        return text.binary(_INTEGER[op], a, b)
    match op:
        case "lt" | "le":
            return text.binary(f"icmp {sign}{op}", a, b)
        case "min" | "max":
            return text.intrinsic(sign + op, a, b)
        case "sar":
            return text.binary("ashr" if sign == "s" else "lshr", a, b)
        case "neg":
            return text.binary("sub", zero, a)
        case "not":
            return text.binary("xor", a, literal(1 if dtype == "bool" else -1, a.element))
        case "abs":
            return a if sign == "u" else text.intrinsic("smax", a, text.binary("sub", zero, a))
        case "div":
            return _divide(text, a, b, signed=sign == "s")
        case "from_float16":
            half = text.convert("bitcast", text.resize(a, "i16"), "half")
            return text.convert("fpext", half, "float")
    raise AssertionError(f"no instruction for {op} on {dtype}")


def _divide(text: FunctionText, a: Value, b: Value, signed: bool) -> Value:
    """Round down, and never trap: not on zero, nor on the least integer over -1."""
    zero, one = literal(0, a.element), literal(1, a.element)
    by_zero = text.binary("icmp eq", b, zero)
    if not signed:
        return text.select(by_zero, zero, text.binary("udiv", a, text.select(by_zero, one, b)))
    negates = text.binary("icmp eq", b, literal(-1, a.element))
    safe = text.select(text.binary("or", by_zero, negates), one, b)
    quotient, rest = text.binary("sdiv", a, safe), text.binary("srem", a, safe)
    opposed = text.binary("icmp slt", text.binary("xor", rest, safe), zero)
    inexact = text.binary("and", opposed, text.binary("icmp ne", rest, zero))
    down = text.select(inexact, text.binary("sub", quotient, one), quotient)
    return text.select(by_zero, zero, text.select(negates, text.binary("sub", zero, a), down))


def _cast(text: FunctionText, x: Value, source: str, result: str) -> Value:
    element, signed = TYPES[result], source not in ("uint8", "bool")
    if result == "bool":
        return text.binary("fcmp une" if is_float(source) else "icmp ne", x, literal(0, x.element))
    if not is_float(source):
        if is_float(result):
            return text.convert("sitofp" if signed else "uitofp", x, element)
        return text.resize(x, element, signed)
    if is_float(result):
        return text.convert("fpext" if result == "float64" else "fptrunc", x, element)
    if result in BYTES:  # they wrap, and a float beyond the integer of its width is 0 mod 256
        bits = 64 if source == "float64" else 32
        fits = text.binary(
            "fcmp olt", text.intrinsic("fabs", x), literal(2 ** (bits - 1), x.element)
        )
        whole = text.convert("fptosi", text.select(fits, x, literal(0, x.element)), f"i{bits}")
        return text.resize(whole, element)
    name = f"llvm.fptosi.sat.{suffix(element, x.lanes)}.{suffix(x.element, x.lanes)}"
    return text.compute(text.call_text(name, vector_of(element, x.lanes), x), element, x.lanes, x)


def _across(text: FunctionText, op: str, dtype: str, x: Value) -> Value:
    while x.lanes > 2:
        half = x.lanes // 2
        halves = [text.shuffle(x, x, range(start, start + half)) for start in (0, half)]
        x = instruction(text, op, dtype, dtype, halves)
    return instruction(text, op, dtype, dtype, [text.extract(x, 0), text.extract(x, 1)])


def transposed(text: FunctionText, rows: list[Value]) -> list[Value]:
    """A square of vectors transposed, by shuffles that are single instructions on x86."""
    count = len(rows)
    quad = min(count, 16 // (8 if rows[0].element in ("double", "i64") else 4))

    def exchange(rows: list[Value], step: int, picks: list[list[int]]) -> list[Value]:
        result = list(rows)
        for low in (row for row in range(count) if not row & step):
            for row, order in zip((low, low + step), picks, strict=True):
                result[row] = text.shuffle(rows[low], rows[low + step], order)
        return result

    step = 1
    if quad == 4:  # interleaving stays within 128 bits, and does the first two rounds
        starts = range(0, count, 4)
        singles = [
            [s + h + i + n for s in starts for i in (0, 1) for n in (0, count)] for h in (0, 2)
        ]
        pairs = [
            [s + h + i + n for s in starts for n in (0, count) for i in (0, 1)] for h in (0, 2)
        ]
        rows = exchange(exchange(rows, 1, singles), 2, pairs)
        rows, step = [rows[s + i] for s in starts for i in (0, 2, 1, 3)], 4
    while step < count:
        low = [count + i - step if i & step else i for i in range(count)]
        rows, step = exchange(rows, step, [low, [i + step for i in low]]), step * 2
    return rows
