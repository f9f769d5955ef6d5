"""A batch as a collator makes it: a dict, perhaps nested, that may hold more than is needed."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from gradsmith.errors import InvalidTypeError
from gradsmith.frontends.backbone import ANY_KEY, UNTRACED
from gradsmith.ir import IRModule, Var
from gradsmith.names import listed

LABELS = ("labels", "label")
# The keywords that the model's `forward` uses, with the text of their values in the trace. None
# stands for a model that has no `forward`, and takes no key but its own.
Untraced: TypeAlias = Mapping[str, str] | None


def untraced_of(module: IRModule) -> Untraced:
    pairs = module.attrs.get(UNTRACED)
    return None if pairs is None else dict(pairs)


def by_key(
    batch: Mapping[Any, Any],
    params: Sequence[Var],
    what: str,
    untraced: Untraced,
    labelled: Sequence[Var] = (),
    spare: Collection[str] = (),
) -> list[Any]:
    """A value for each of `params`, which are the `what` of a call.

    The key "labels" serves for the one of `labelled` that is missing, and `spare` keys are unused.
    """
    names = [param.name_hint for param in params]
    if batch.keys() == set(names):
        return [batch[name] for name in names]
    found: dict[str, Any] = {}
    others: dict[tuple[str, ...], Any] = {}
    for path, value in _leaves(batch, (), names):
        name = next((each for each in ("_".join(path), path[-1]) if each in names), None)
        if name in found:
            raise InvalidTypeError(f"the batch has {name} twice")
        if name is not None:
            found[name] = value
        elif value is not None:
            others[path] = value
    missing = [name for name in names if name not in found]
    labels = [path for path in others if path[-1] in LABELS]
    if len(missing) == len(labels) == 1 and missing[0] in (x.name_hint for x in labelled):
        found[missing.pop()] = others.pop(labels[0])
    others = {path: value for path, value in others.items() if path[-1] not in spare}
    if missing or (others and untraced is None):
        raise InvalidTypeError(f"the {what}s are named {listed(names)}, but got {listed(batch)}")
    if used := [".".join(path) for path, x in others.items() if _matters(path, x, untraced or {})]:
        raise InvalidTypeError(
            f"the model would use {listed(used)}, but was traced without it or with another value",
            hint="put it in the example that you import the model with, or leave it out",
        )
    return [found[name] for name in names]


def _leaves(
    value: Any, path: tuple[str, ...], names: Sequence[str]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Containers are opened as the importer opens them when it names the inputs."""
    prefix = "_".join(path) + "_"
    is_split = isinstance(value, list | tuple) and any(name.startswith(prefix) for name in names)
    if prefix[:-1] in names or not (is_split or isinstance(value, Mapping)):
        yield path, value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _leaves(each, (*path, str(key)), names)
    else:
        for key, each in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from _leaves(each, (*path, str(key)), names)


def _matters(path: Sequence[str], value: Any, untraced: Mapping[str, str]) -> bool:
    key = next((each for each in (path[0], path[-1], ANY_KEY) if each in untraced), None)
    is_plain = type(value) in (bool, int, float, str)
    return key is not None and not (is_plain and repr(value) == untraced[key])
