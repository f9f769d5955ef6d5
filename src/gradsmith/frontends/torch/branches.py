"""Python's branches on tensors: each goes the way of the real example, and becomes an assertion.

The model runs once in PyTorch under `Outcomes`, and is then traced under `Asserting`. They are
matched by the place in the code, since libraries skip some tests while they are being traced.
"""

import json
import sys
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.frames import current_line, package_of, site_of
from gradsmith.frontends.torch.trees import leaves_of
from gradsmith.ir import Dim, Expr, const
from gradsmith.ops import op
from gradsmith.ops.primitives.guards import check_decision

_redispatch: Any = torch.overrides.redispatch_function
_MARK = "gradsmith:"  # starts the message of an assertion of ours, which goes on in JSON
USE_WHERE = "choose with torch.where"


def _truth(func: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """The bool tensor whose element `func` would hand to Python, if it is such a function."""
    name = getattr(func, "__name__", "")
    if name in ("__bool__", "is_nonzero") or (name == "item" and args[0].dtype == torch.bool):
        return args[0].reshape(()).bool()  # type: ignore[no-any-return]
    if name == "allclose":
        return torch.isclose(*args, **kwargs).all()
    if name == "__contains__" or (name == "equal" and args[0].shape == args[1].shape):
        return torch.eq(*args).all() if name == "equal" else torch.eq(*args).any()
    return None


def _selects(func: Any, args: Any) -> bool:
    """Whether the shape of the result of `func` depends on data."""
    name = getattr(func, "__name__", "")
    if name == "__getitem__":
        return any(torch.is_tensor(x) and x.dtype == torch.bool for x in leaves_of(args[1]))
    return name in ("nonzero", "argwhere", "masked_select") or (name, len(args)) == ("where", 1)


class _Branches(TorchFunctionMode):
    _valid: Any = None  # the last verdict of torch.distributions on its arguments

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._is_all_true:
            self._valid = args[0].all()
            return self._valid
        if (truth := _truth(func, args, kwargs)) is not None:
            return self.decide(truth, _place(), is_validation=args[0] is self._valid)
        if getattr(func, "__module__", "") == "torch.nn.functional":  # some of these branch too
            with self:
                return _redispatch(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if _selects(func, args):
            self.selected([size for x in leaves_of(result) for size in x.shape], (_place(), func))
        return result

    @abstractmethod
    def selected(self, sizes: list[Any], place: Hashable) -> None: ...

    @abstractmethod
    def decide(self, truth: torch.Tensor, place: Hashable, is_validation: bool) -> bool: ...


def _place() -> Hashable:
    for frame, _ in walk_stack(sys._getframe()):
        is_relay = frame.f_code.co_name in ("__torch_function__", "handle_torch_function")
        if package_of(frame) != "gradsmith" and not is_relay:
            return site_of(frame)
    return None


class Outcomes(_Branches):
    """Notes which way the branches go in a real run. Validation is left to the compiled code."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Hashable, list[Any]] = defaultdict(list)

    def selected(self, sizes: list[Any], place: Hashable) -> None:
        self.found[place].append(sizes)

    def decide(self, truth: torch.Tensor, place: Hashable, is_validation: bool) -> bool:
        self.found[place].append(outcome := is_validation or bool(truth))
        return outcome


class Asserting(_Branches):
    """Takes a trace along the path of `outcomes`, and asserts in it that the path is right."""

    def __init__(self, outcomes: Mapping[Hashable, list[Any]]) -> None:
        super().__init__()
        self._outcomes = {place: deque(found) for place, found in outcomes.items()}

    def selected(self, sizes: list[Any], place: Hashable) -> None:
        """Given the example's counts, PyTorch itself takes their path and asserts it."""
        found = self._outcomes[place].popleft() if self._outcomes.get(place) else []
        for size, count in zip(sizes, found, strict=False):
            if isinstance(size, torch.SymInt) and size.node.hint is None:
                size.node.shape_env.set_real_tensor_prop_unbacked_vals(size.node._expr, count)

    def decide(self, truth: torch.Tensor, place: Hashable, is_validation: bool) -> bool:
        if not (is_validation or self._outcomes.get(place)):
            raise UnsupportedError(
                "the model branches on a tensor when it is traced, but not when it runs",
                where=current_line(),
                hint=USE_WHERE,
            )
        outcome = is_validation or self._outcomes[place].popleft()
        if is_validation:
            message = "an argument or a sample of a torch.distributions object is not valid"
        else:
            message = (
                f"a condition on a tensor is {not outcome} in this call, but the compiled code "
                f"has only the path on which it is {outcome}, as it was for the example"
            )
        note = _MARK + json.dumps([current_line() or "", message])
        torch._assert_async(truth if outcome else truth.logical_not(), note)
        return outcome


def checked(earlier: Expr | None, truth: Expr, node: fx.Node) -> Expr:
    """The condition that holds after the assertion `node`, which tests `truth`."""
    note = str(node.args[1]) if len(node.args) > 1 else "an assertion of the model fails"
    line, message = json.loads(note.removeprefix(_MARK)) if note.startswith(_MARK) else ("", note)
    truth = op.reshape(truth.astype("bool"), ())
    # Each check reads the one before it, so the first to fail is the one that is reported.
    return check_decision(truth if earlier is None else earlier & truth, 0, message, line)


def assumed(earlier: Expr | None, text: str, margin: Dim, line: str | None) -> Expr:
    """The condition that holds after a test of what the trace has assumed of a count."""
    message = (
        f"the imported model has only the path on which {text}, as it was for the example; "
        "a count is the number of elements that a mask selects"
    )
    truth = op.dim_value(margin) >= 0
    return check_decision(truth if earlier is None else earlier & truth, 0, message, line or "")


@contextmanager
def asserting_checks() -> Iterator[None]:
    """Trace `torch._check_tensor_all`, which would read the tensor, as an assertion on it."""

    def check(_: type, truth: torch.Tensor, message: Callable[[], str] | None = None) -> None:
        note = [current_line() or "", "a check that the model makes of its tensors fails"]
        torch._assert_async(truth.all(), _MARK + json.dumps(note))

    with patch.object(torch, "_check_tensor_all_with", check):
        yield


def or_true(condition: Expr | None) -> Expr:
    return const(True) if condition is None else condition


def refuse_coin_tosses(graph: fx.Graph) -> None:
    """A branch on nothing but a random draw, such as LayerDrop, is sure to go the other way."""
    given: set[fx.Node] = set()
    drawn: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target is torch.ops.aten._assert_async.msg and node.args[0] in drawn - given:
            note = str(node.args[1])
            line, message = json.loads(note.removeprefix(_MARK)) if _MARK in note else ("", "")
            if message.startswith("a condition"):
                raise UnsupportedError(
                    "the model branches on a random draw, and a trace has only one of its paths",
                    where=line,
                    hint="choose with torch.where, or turn off the layer drop",
                )
        sources = [x for x in node.all_input_nodes if torch.is_tensor(x.meta.get("val"))]
        if node.op == "placeholder" or not given.isdisjoint(sources):
            given.add(node)
        tags = getattr(node.target, "tags", ())
        if torch.Tag.nondeterministic_seeded in tags or not drawn.isdisjoint(sources):
            drawn.add(node)
