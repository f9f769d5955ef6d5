"""Modules and functions as Graphviz text."""

from collections.abc import Iterator

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import Call, Constant, Expr, Function, Invoke, IRModule, Tuple, TupleItem, Var

_LONGEST_LINE = 80
_ESCAPES = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}


def to_graphviz(node: IRModule | Function) -> str:
    """A DOT digraph with a cluster for each function and a box for each binding."""
    if not isinstance(node, IRModule | Function):
        raise InvalidTypeError(f"only modules and functions can be drawn, not {node!r:.80}")
    functions = node.functions if isinstance(node, IRModule) else {node.name: node}
    lines = ["digraph gradsmith {", '  node [shape=box, fontname="monospace"];']
    for number, (name, function) in enumerate(functions.items()):
        if isinstance(function, Function):
            lines += [f"  subgraph cluster_{number} {{", f"    label={_label(name)};"]
            lines += [f"    {line};" for line in _statements(function, f"f{number}_")]
            lines.append("  }")
    return "\n".join([*lines, "}", ""])


def _label(*lines: str) -> str:
    """A quoted label in which nothing from a name is special to DOT."""
    short = (x if len(x) <= _LONGEST_LINE else f"{x[:_LONGEST_LINE]}..." for x in lines if x)
    shown = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in short)
    return '"' + "\\n".join(line.translate(str.maketrans(_ESCAPES)) for line in shown) + '"'


def _title(value: Expr) -> str:
    if isinstance(value, Call):
        return value.op.name
    if isinstance(value, TupleItem):
        return f"[{value.index}]"
    if isinstance(value, Invoke):
        return f"{value.callee}(...)"
    return "tuple" if isinstance(value, Tuple) else "alias"


def _statements(function: Function, prefix: str) -> Iterator[str]:
    ids: dict[Expr, str] = {}

    def declare(node: Expr, label: str, style: str = "") -> str:
        ids[node] = f"{prefix}{len(ids)}"
        return f"{ids[node]} [label={label}{style}]"

    def edges(sources: tuple[Expr, ...], target: str) -> Iterator[str]:
        for source in sources:
            if isinstance(source, Var | Constant):
                if source not in ids:
                    yield declare(source, _label(repr(source)), ", shape=plaintext")
                yield f"{ids[source]} -> {target}"
            else:
                yield from edges(source.args, target)

    for param in function.params:
        yield declare(param, _label(param.name_hint, str(param.type)), ", shape=ellipse")
    for var, value in function.bindings:
        title = f"{var.name_hint} = {_title(value)}"
        yield declare(var, _label(title, str(var.type), value.origin.layer))
        yield from edges(value.args if isinstance(value, Call) else (value,), ids[var])
    yield f'{prefix}result [label="return", shape=doublecircle]'
    yield from edges((function.result,), f"{prefix}result")
