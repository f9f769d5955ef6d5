"""The public API is frozen: it is compared with the listing in data/api.txt.

After exporting a name on purpose, list it with `python -m tests.test_api`.
"""

import ast
import inspect
from enum import Enum
from functools import cache
from pathlib import Path

import pytest
import typer

import gradsmith as gs
from gradsmith.cli.commands import app
from gradsmith.ir import Call, Weight
from gradsmith.ops.definition import public_ops
from gradsmith.runtime.arrays import Result
from gradsmith.training.engine.reports import Profile, Summary
from gradsmith.training.fit.history import History

LISTING = Path(__file__).parent / "data" / "api.txt"
# Users are handed these, but never name them: their members are public, their constructors not.
HANDED_OUT = (Call, History, Profile, Result, Summary, Weight)
# Members that the compiler's packages share. The manual leaves them out, and they may change.
UNLISTED = {
    "Expr": {"origin", "tensor_type", "with_args"},
    "Call": {"arity", "op", "operands"},
    "Var": {"args"},
    "Function": {"bindings", "blocks", "graph", "result"},
    "IRModule": {"graph"},
    "Loss": {"reductions"},
    "Profile": {"kernels"},
    "SetupTrainer": {"loss", "loss_args", "optimizer"},
    "VirtualMachine": {"executable"},
}
SPECIAL = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__"}


def parameters(function, bound=False):
    """A signature without annotations. A default that is not plain data shows as `...`."""

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty:
            try:
                ast.literal_eval(repr(default))
            except (SyntaxError, ValueError):
                default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    listed = list(inspect.signature(function).parameters.values())[bound:]
    return str(inspect.Signature(map(plain, listed))).replace("=Ellipsis", "=...")


@cache
def declared(cls):
    """The names that a class itself defines, annotates or assigns to `self`."""
    nodes = ast.walk(ast.parse(inspect.getsource(cls)))
    stores = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    assigned = {node.attr for node in stores if ast.unparse(node.value) == "self"}
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def members(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("gradsmith.")]
    hidden = {name for base in ours for name in UNLISTED.get(base.__name__, ())}
    for name in sorted({name for base in ours for name in declared(base)} - hidden):
        if name in SPECIAL or not name.startswith("_"):
            value, static = getattr(cls, name, None), inspect.getattr_static(cls, name, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            takes_self = inspect.isfunction(static)
            yield f"{path}.{name}", parameters(value, takes_self) if is_method else ""


def namespace(path, module, seen):
    """What `module` exports. Something that was met before shows as `= <its first name>`."""
    names = dir(module) if module is gs.script.T else module.__all__
    values = {f"{path}.{name}": getattr(module, name) for name in sorted(names)}
    # What is listed under its own name comes first, so that the others are its aliases.
    for name, value in sorted(values.items(), key=lambda item: not is_own_name(*item)):
        if value in seen:
            yield name, f" = {seen[value]}"
            continue
        seen[value] = name
        is_called = inspect.isfunction(value) or inspect.isclass(value)
        yield name, parameters(value) if is_called else ""
        if inspect.isclass(value):
            yield from members(name, value)
    for name, value in values.items():
        if inspect.ismodule(value) and seen[value] == name:
            yield from namespace(name, value, seen)


def is_own_name(path, value):
    return f".{getattr(value, '__name__', '')}".endswith(path[path.rindex(".") :])


def command(path, node):
    """A command's arguments as a signature, in which required flags follow the `*`."""
    places, required = [], []
    for each in node.params:
        default = getattr(each.default, "value", each.default)
        default = str(default) if isinstance(default, Path) else default
        if each.param_type_name == "argument":
            places.append(each.name if each.required else f"{each.name}={default!r}")
            continue
        required += [each.name] if each.required else []
        for flag in (*each.opts, *each.secondary_opts):
            yield f"{path} {flag}", "" if each.required else f" = {default!r}"
            for choice in type(each.default) if isinstance(each.default, Enum) else ():
                yield f"{path} {flag} {choice.value}", ""
    yield path, f"({', '.join([*places, '*', *required] if required else places)})"
    for name, child in getattr(node, "commands", {}).items():
        yield from command(f"{path} {name}", child)


@cache
def present():
    """Each public name, with what follows it in the listing."""
    ops = {f"gs.op.{name}": op for name, op in public_ops().items()}
    found = {name: parameters(op) for name, op in ops.items()}
    found.update(namespace("gs", gs, {op: name for name, op in ops.items()}))
    for cls in HANDED_OUT:
        found.update(members(cls.__name__, cls))
    found.update(command("gradsmith", typer.main.get_command(app)))
    return found


def stored():
    found = {}
    for line in LISTING.read_text(encoding="utf-8").splitlines():
        name = line.partition("(")[0].partition(" = ")[0]
        found[name] = line.removeprefix(name)
    return found


def read(signature):
    """The parameters by position, and those by keyword only: `(name, kind, default's text)`."""
    args = ast.parse(f"def f{signature}: pass").body[0].args
    places = [(a.arg, "place") for a in args.posonlyargs] + [(a.arg, "either") for a in args.args]
    defaults = [None] * (len(places) - len(args.defaults)) + list(map(ast.unparse, args.defaults))
    pairs = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    others = {(a.arg, "keyword", default and ast.unparse(default)) for a, default in pairs}
    others |= {("", kind, "") for kind in ("vararg", "kwarg") if getattr(args, kind)}
    return [(*place, default) for place, default in zip(places, defaults, strict=True)], others


def compatible(old, new):
    """Whether `new` is `old` with at most more parameters, which have defaults and come last."""
    if not (old.startswith("(") and new.startswith("(")):
        return old == new
    (places, others), (new_places, new_others) = read(old), read(new)
    added = [*new_places[len(places) :], *(new_others - others)]
    displaces_varargs = ("", "vararg", "") in others and new_places != places
    kept = new_places[: len(places)] == places and others <= new_others and not displaces_varargs
    return kept and all(default is not None for _, _, default in added)


def broken():
    now = present()
    return [
        f"{name}{old} is now {name + now[name] if name in now else 'gone'}"
        for name, old in stored().items()
        if name not in now or not compatible(old, now[name])
    ]


def test_nothing_listed_is_gone_or_changed():
    assert broken() == []


def test_every_public_name_is_listed():
    unlisted = sorted(present().keys() - stored().keys())
    assert unlisted == [], "make these private, or run python -m tests.test_api"


def test_scripts_reach_every_op():
    for name in public_ops():
        found = gs.script.R
        for part in name.split("."):
            found = getattr(found, part)
        assert found is public_ops()[name]


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("(x, axis=0, *, fast=False)", True),
        ("(x, axis=0, more=1, *, also=None, fast=False, **rest)", True),
        ("(x, *, fast=False)", False),
        ("(x, axis=0)", False),
        ("(data, axis=0, *, fast=False)", False),
        ("(x, more=1, axis=0, *, fast=False)", False),
        ("(x, axis=-1, *, fast=False)", False),
        ("(x, axis, *, fast=False)", False),
        ("(x, axis=0, *, fast=True)", False),
        ("(x, axis=0, *, fast=False, more)", False),
        ("(x, *, axis=0, fast=False)", False),
        ("(x, /, axis=0, *, fast=False)", False),
        ("", False),
    ],
)
def test_only_additions_with_defaults_are_compatible(new, allowed):
    assert compatible("(x, axis=0, *, fast=False)", new) == allowed


if __name__ == "__main__":
    if faults := broken():
        raise SystemExit("\n".join(["these would break users' programs:", *faults]))
    lines = (f"{name}{rest}\n" for name, rest in sorted(present().items()))
    LISTING.write_text("".join(lines), encoding="utf-8")
