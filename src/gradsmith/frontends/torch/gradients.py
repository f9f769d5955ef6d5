"""Refusing the backward rules and gradient hooks that a trace would lose.

A frozen weight counts as one that trains, since it can be thawed or adapted after the import.
"""

import ast
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from traceback import walk_stack
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.frames import current_line, package_of

_PLAIN_OPS = "say what it does with plain ops and detach(), or remove it"
_FRAME = re.compile(r'File "(.*)", line (\d+), in \w+\n?(.*)')
_APPLIED = re.compile(r"\b(_*[A-Z]\w*)\.apply\(")

Rules = dict[str, str | None]  # the names of autograd.Functions, and the lines that apply them


def refuse_tensor_hooks(tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in tensors:
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise UnsupportedError(
                f"the gradient of {name} has a hook, which cannot be imported", hint=_PLAIN_OPS
            )


def refuse_module_hooks(model: torch.nn.Module) -> None:
    shared = torch.nn.modules.module
    hooked = [n for n, m in model.named_modules() if m._backward_hooks or m._backward_pre_hooks]
    if hooked or shared._global_backward_hooks or shared._global_backward_pre_hooks:
        name = (hooked[0] or "the model") if hooked else "every module"
        raise UnsupportedError(
            f"{name} has a backward hook, which cannot be imported", hint=_PLAIN_OPS
        )


def _refuse(rules: Mapping[str, str | None]) -> None:
    if "CheckpointFunction" in rules:
        raise UnsupportedError(
            "the model uses reentrant checkpoints",
            where=rules["CheckpointFunction"],
            hint="use_reentrant=False",
        )
    if rules:
        raise UnsupportedError(
            f"the model has its own backward rules, in {', '.join(sorted(rules))}",
            where=next(filter(None, rules.values()), None),
            hint=_PLAIN_OPS,
        )


def _refuse_hook(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "the model hooks a tensor's gradient", where=current_line(), hint=_PLAIN_OPS
    )


def _asked_by_model() -> bool:
    packages = (package_of(frame) for frame, _ in walk_stack(sys._getframe()))
    return next(package for package in packages if package != "gradsmith") != "torch"


class _Unhookable:
    """A tensor's `grad_fn`, as the model sees it."""

    register_hook = register_prehook = _refuse_hook

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)


def _tensors(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class BackwardRules(TorchFunctionMode):
    """Follows what depends on the weights of `model`, and through which autograd.Functions."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._rules: Any = WeakIdKeyDictionary()
        weights: list[torch.Tensor] = list(model.parameters())
        for module in model.modules():
            stored = module._buffers.keys() - module._non_persistent_buffers_set
            weights += _tensors([module._buffers[name] for name in stored])
        self._mark(weights, {})

    def _mark(self, tensors: Any, rules: Rules) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in _tensors(tensors):
                if tensor.is_floating_point():
                    self._rules[tensor] = self._rules.get(tensor, {}) | rules

    def _behind(self, *values: Any) -> Rules | None:
        """The rules between the weights and `values`, or None if no gradient passes."""
        with torch._C.DisableTorchFunction():
            tensors = _tensors(values)
            found = [self._rules[x] for x in tensors if x in self._rules]
        return {name: line for each in found for name, line in each.items()} if found else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook:
            _refuse_hook()
        result = func(*args, **kwargs or {})
        if getattr(func, "__self__", None) is torch.Tensor.grad_fn and result and _asked_by_model():
            return _Unhookable(result)
        name = getattr(func, "__name__", "")
        cuts = name == "detach" or name.startswith("new_") or name.endswith("_like")
        sources = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
        if torch.is_grad_enabled() and not cuts and (rules := self._behind(sources)) is not None:
            self._mark(result, rules)
            if name == "__setitem__" or (args and result is args[0] and torch.is_tensor(result)):
                with torch._C.DisableTorchFunction():
                    self._mark((args[0], args[0]._base), rules)
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            result = super(_SingleLevelFunction, function).apply(*args, **kwargs)  # type: ignore[misc]
            if torch.is_grad_enabled() and (rules := self._behind(args)) is not None:
                self._mark(result, rules | {function.__name__: current_line()})
            return result

        # Function.apply ends here, even if the user took it from the class long ago.
        with patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True), self:
            yield

    def check(self, outputs: list[torch.Tensor]) -> None:
        rules = self._behind(outputs) or {}
        # Autograd's own graph also knows of writes through any view, though only for what trains.
        pending: list[Any] = [output.grad_fn for output in outputs]
        seen = {None}
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [source for source, _ in node.next_functions]
                if isinstance(node, BackwardCFunction):
                    rules.setdefault(type(node).__name__.removesuffix("Backward"), None)
        _refuse(rules)


def refuse_exported_rules(program: ExportedProgram) -> None:
    """Export keeps only the forward of an autograd.Function, but also the lines that ran."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    behind: dict[fx.Node, Rules] = {
        node: {} for node, spec in specs if spec.kind is InputKind.PARAMETER or spec.persistent
    }
    places: dict[tuple[str, ...], str | None] = {}
    for node in program.graph.nodes:
        sources = [behind[source] for source in node.all_input_nodes if source in behind]
        untracked = node.name.startswith("detach") or (
            str(node.target) == "wrap_with_set_grad_enabled" and not node.args[0]
        )
        if not sources or untracked:
            continue
        rules = behind[node] = {name: line for each in sources for name, line in each.items()}
        where = None
        for frame in _FRAME.findall(node.meta.get("stack_trace") or ""):
            where = f"{frame[0]}:{frame[1]}"
            if frame not in places:
                places[frame] = _function_at(*frame)
            if name := places[frame]:
                rules.setdefault(name, where)
        # What autograd makes of a Function that returns its argument.
        if node.target is torch.ops.aten.view_as.default and len(set(node.args)) == 1 and not rules:
            rules["an autograd.Function"] = where
        if node.op == "output":
            _refuse(rules)


def _function_at(file: str, line: str, text: str) -> str | None:
    """The autograd.Function that this line applies or is part of. It may not be loaded."""
    if applied := _APPLIED.search(text):
        return applied[1]
    kinds: list[Any] = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
        code = getattr(kind.forward, "__code__", None)
        if code and code.co_filename == file and any(int(line) == n for *_, n in code.co_lines()):
            return str(kind.__name__)
    source = "".join(linecache.getlines(file))
    if "backward" in source and linecache.getline(file, int(line)).strip() == text.strip():
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse(source)):
                if (
                    isinstance(node, ast.ClassDef)
                    and node.lineno <= int(line) <= (node.end_lineno or 0)
                    and any(ast.unparse(base).endswith("Function") for base in node.bases)
                ):
                    return node.name
    return None
