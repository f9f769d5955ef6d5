"""Keeping a model's backward rules and hooks in its export, or refusing those that would be lost.

A frozen weight counts as one that trains, since it can be thawed or adapted after the import.
"""

import ast
import linecache
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from traceback import walk_stack
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch import autograd_ops
from gradsmith.frontends.torch.frames import current_line, package_of
from gradsmith.frontends.torch.functions import (
    USE_FULL_HOOK,
    Backward,
    FunctionTracer,
    Hooks,
    MissingBackwardError,
    after_hooks,
)

_USE_JIT = "remove it, or write the step with gs.jit"
_FRAME = re.compile(r'File "(.*)", line (\d+), in \w+\n?(.*)')
_APPLIED = re.compile(r"\b(_*[A-Z]\w*)\.apply\(")

_HIGHEST_ORDER = 3  # to which a Function that applies Functions is followed

Rules = dict[str, str | None]  # the names of autograd.Functions, and the lines that apply them


def parameter_hooks(model: torch.nn.Module) -> dict[str, Hooks]:
    """By name, since an export runs on other tensors in the places of the parameters."""
    return {name: hooks for name, x in model.named_parameters() if (hooks := x._backward_hooks)}


def refuse_tensor_hooks(
    tensors: Iterable[tuple[str, Tensor]], spared: Iterable[Tensor] = ()
) -> None:
    """The `spared` tensors may have hooks that return a gradient."""
    allowed = set(map(id, spared))
    for name, x in tensors:
        if x._post_accumulate_grad_hooks or (x._backward_hooks and id(x) not in allowed):
            raise UnsupportedError(
                f"the gradient of {name} has a hook, which cannot be imported", hint=_USE_JIT
            )


def refuse_module_hooks(model: torch.nn.Module) -> None:
    """Those of the deprecated kind see the gradients of whatever op PyTorch happens to run last."""
    shared = torch.nn.modules.module
    hooked = [
        n for n, m in model.named_modules() if m._backward_hooks and not m._is_full_backward_hook
    ]
    if hooked or (shared._global_backward_hooks and not shared._global_is_full_backward_hook):
        name = (hooked[0] or "the model") if hooked else "every module"
        raise UnsupportedError(
            f"{name} has a backward hook of the deprecated kind", hint=USE_FULL_HOOK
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
            f"the program has lost its backward rules, in {', '.join(sorted(rules))}",
            where=next(filter(None, rules.values()), None),
            hint="import the model itself",
        )


def _refuse_hook(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "the model hooks a grad_fn", where=current_line(), hint="use the tensor's register_hook"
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


class _Site(NamedTuple):
    backward: Backward | None
    results: Sequence[Tensor]


class BackwardRules(TorchFunctionMode, FunctionTracer):
    """Puts what `model` does with autograd into its export, as the ops of `autograd_ops`."""

    def __init__(self, model: torch.nn.Module, hooks: Mapping[str, Hooks]) -> None:
        super().__init__()
        self._model, self._given_hooks = model, hooks
        self._sites: list[_Site] = []
        self._hooks: Any = WeakIdKeyDictionary()  # of each tensor, by its version
        self._order = 1  # of the derivatives that training takes
        self._is_backward = False
        self._behind_weights: Any = WeakIdKeyDictionary()
        self._weights: list[Tensor] = list(model.parameters())
        for module in model.modules():
            stored = module._buffers.keys() - module._non_persistent_buffers_set
            self._weights += _tensors([module._buffers[name] for name in stored])
        self._mark(self._weights)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A block that runs the model, and ends with a call of `trace_rules`."""
        if not torch.compiler.is_exporting():  # real tensors have the real autograd
            yield
            return
        with self.installed(), self:
            for name, hooks in self._given_hooks.items():
                self._hooks_of(self._model.get_parameter(name)).update(hooks)
            yield

    def trace_rules(self) -> None:
        """Run each backward rule on a stand-in for its gradient, the last one first."""
        if not self._sites:
            return
        self._is_backward, before, done = True, self._buffer_states(), 0
        for _ in range(self._order):  # a rule may apply further Functions
            pending, done = list(enumerate(self._sites))[done:], len(self._sites)
            for number, (backward, results) in reversed(pending):
                if backward is None:
                    continue
                seeds = [autograd_ops.seed(y, number, n) for n, y in enumerate(results)]
                self._mark(seeds)
                with suppress(MissingBackwardError):  # an error only if a gradient gets there
                    autograd_ops.rule(seeds, list(backward(seeds)), number)
        for name, state in self._buffer_states().items():
            if state != before.get(name):
                self.refuse(f"a backward rule or a hook changes {name}", _USE_JIT)

    def _buffer_states(self) -> dict[str, tuple[int, int]]:
        return {name: (id(x), x._version) for name, x in self._model.named_buffers()}

    def refuse(self, reason: str, hint: str) -> NoReturn:
        raise UnsupportedError(
            f"the model cannot be imported: {reason}", where=current_line(), hint=hint
        )

    def tracks(self, x: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            return x.requires_grad or x in self._behind_weights

    def join(
        self, name: str, values: Sequence[Tensor], inputs: Sequence[Tensor], rule: Backward | None
    ) -> Sequence[Tensor]:
        line, number = current_line() or "", len(self._sites)
        results: list[Tensor] = autograd_ops.function(values, inputs, name, number, line)
        self._sites.append(_Site(rule, results))
        return results

    def _mark(self, tensors: Any) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in _tensors(tensors):
                if tensor.is_floating_point():
                    self._behind_weights[tensor] = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = getattr(func, "__self__", None)
        if func is Tensor.register_hook:
            return self._register_hook(*args, **kwargs)
        if func is torch.autograd.grad:
            return self._grad(*args, **kwargs)
        if func is Tensor.register_post_accumulate_grad_hook:
            self.refuse("it registers a hook that runs after accumulation", _USE_JIT)
        if self._is_backward and func in (Tensor.backward, torch.autograd.backward):
            self.refuse("a backward rule calls backward()", "use torch.autograd.grad")
        is_setter = attribute is Tensor.requires_grad and name == "__set__"
        if func is Tensor.requires_grad_ or is_setter:
            return self._set_requires_grad(*args, **kwargs)
        result = func(*args, **kwargs)
        if attribute is Tensor.grad_fn and result and _asked_by_model():
            return _Unhookable(result)
        if kwargs.get("requires_grad") and torch.is_tensor(result):
            self._emit(autograd_ops.leaf, result)
        cuts = name == "detach" or name.startswith("new_") or name.endswith("_like")
        sources = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
        if torch.is_grad_enabled() and not cuts and any(map(self.tracks, _tensors(sources))):
            self._mark(result)
            if name == "__setitem__" or (args and result is args[0] and torch.is_tensor(result)):
                with torch._C.DisableTorchFunction():
                    self._mark((args[0], args[0]._base))
        return result

    def _emit(self, op: Any, *args: Any) -> Any:
        with torch.enable_grad():  # or the export would move it into a graph of its own
            return op(*args)

    def _set_requires_grad(self, x: Tensor, requires_grad: bool = True) -> Tensor:
        if requires_grad and not x.requires_grad:
            self._emit(autograd_ops.leaf, x)
        with torch._C.DisableTorchFunction():  # export has no such op
            return x.requires_grad_(requires_grad)

    def _register_hook(self, x: Tensor, hook: Any) -> RemovableHandle:
        if not self.tracks(x):
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        if any(x is weight for weight in self._weights):
            self.refuse("each call adds a hook to a weight", "register it once, outside forward")
        hooks = self._hooks_of(x)
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle

    def _hooks_of(self, x: Tensor) -> OrderedDict[int, Any]:
        versions = self._hooks.setdefault(x, {})
        if x._version not in versions:
            hooks = versions[x._version] = OrderedDict[int, Any]()
            self._emit(autograd_ops.hook, x, len(self._sites), current_line() or "")
            self._sites.append(_Site(lambda seeds: [after_hooks(hooks, *seeds)], [x]))
        found: OrderedDict[int, Any] = versions[x._version]
        return found

    def _grad(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        grad_outputs: Any = None,
        create_graph: bool = False,
        allow_unused: bool | None = None,
        is_grads_batched: bool = False,
        materialize_grads: bool = False,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        if is_grads_batched:
            self.refuse("it uses is_grads_batched", "take one gradient for each row")
        for x in inputs:
            if x in self._hooks:
                self.refuse("it takes the gradient of a tensor that has a hook", _USE_JIT)
        if not all(x.requires_grad for x in (*outputs, *inputs)):
            raise RuntimeError("One of the differentiated Tensors does not require grad")
        given = [grad_outputs] if torch.is_tensor(grad_outputs) else grad_outputs
        seeds = []
        for y, dy in zip(outputs, given or [None] * len(outputs), strict=True):
            if dy is None and y.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            seeds.append(torch.ones_like(y) if dy is None else dy.to(y.dtype))
        used = [materialize_grads or each for each in _are_used(inputs, outputs)]
        if not (allow_unused or all(used)):
            raise RuntimeError("One of the differentiated Tensors is not used in the graph")
        found = self._emit(autograd_ops.grad, list(outputs), list(inputs), seeds, create_graph)
        if create_graph:
            self._order = min(self._order + 1, _HIGHEST_ORDER)
            self._mark(found)
        found = found if create_graph else [x.detach() for x in found]
        return tuple(x if is_used else None for x, is_used in zip(found, used, strict=True))


def _are_used(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[bool]:
    pending: list[Any] = [y.grad_fn for y in outputs]
    seen, leaves = {None}, set(map(id, outputs))
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            pending += [source for source, _ in node.next_functions]
    return [id(x) in leaves if x.is_leaf else x.grad_fn in seen for x in inputs]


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
