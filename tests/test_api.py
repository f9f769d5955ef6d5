"""What the manual shows keeps working: the package is compared with the listing in data/api.txt.

`python -m tests.test_api [gs.Trainer.fit ...]` lists new ops, commands and the names given.
"""

import ast
import inspect
import sys
from enum import Enum
from functools import cache, reduce
from pathlib import Path

import pytest
import typer

import gradsmith as gs
from gradsmith.cli.commands import app
from gradsmith.ir import Call, Weight
from gradsmith.ops.definition import Op, public_ops
from gradsmith.runtime.arrays import Result
from gradsmith.training.engine.reports import Profile, Summary
from gradsmith.training.fit.history import History

LISTING = Path(__file__).parent / "data" / "api.txt"
# Users are handed these, but never name them: their members are public, their constructors not.
HANDED_OUT = {cls.__name__: cls for cls in (Call, History, Profile, Result, Summary, Weight)}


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


def described(name):
    """What follows `name` in the listing, or None if there is no such thing."""
    root, *path = name.split(".")
    if not path:
        return commands().get(name)
    owner = reduce(lambda x, part: getattr(x, part, None), path[:-1], HANDED_OUT.get(root, gs))
    value = getattr(owner, path[-1], None)
    if not inspect.isclass(owner):
        is_called = inspect.isfunction(value) or isinstance(value, type | Op)
        return None if value is None else parameters(value) if is_called else ""
    ours = (base for base in owner.__mro__ if base.__module__.startswith("gradsmith."))
    if not any(path[-1] in declared(base) for base in ours):
        return None
    takes_self = inspect.isfunction(inspect.getattr_static(owner, path[-1], None))
    return parameters(value, takes_self) if inspect.isroutine(value) else ""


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
def commands():
    return dict(command("gradsmith", typer.main.get_command(app)))


def always_listed():
    """Stored scripts name ops, so each is public whether or not the manual shows it."""
    return {*(f"gs.op.{name}" for name in public_ops()), *commands()}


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
    changes = ((name, old, described(name)) for name, old in stored().items())
    return [
        f"{name}{old} is now {'gone' if new is None else name + new}"
        for name, old, new in changes
        if new is None or not compatible(old, new)
    ]


def test_nothing_listed_is_gone_or_changed():
    assert broken() == []


def test_every_op_and_command_is_listed():
    assert sorted(always_listed() - stored().keys()) == [], "run python -m tests.test_api"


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
    names = sorted({*stored(), *always_listed(), *sys.argv[1:]})
    lines = [name + described(name) + "\n" for name in names]
    LISTING.write_text("".join(lines), encoding="utf-8")
