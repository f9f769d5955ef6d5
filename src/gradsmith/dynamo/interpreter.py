"""Running a Dynamo graph node by node, so that errors name the line that each node came from."""

import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import PurePath
from typing import Any, NoReturn

import torch
from torch import fx
from torch._ops import HigherOrderOperator

from gradsmith.capture.control import ControlFlow
from gradsmith.capture.recording import Path, Recording
from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch import control
from gradsmith.ir import Origin

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH = PurePath(torch.__file__).parent
_LEAVE_OUT = "move it to a function that has @torch.compiler.disable"


def refusal(reason: str, hint: str | None, where: Origin) -> UnsupportedError:
    return UnsupportedError(
        f"gradsmith cannot compile this: {reason}", hint=hint or _LEAVE_OUT, where=str(where)
    )


def line_of(node: fx.Node) -> Origin | None:
    """The innermost line outside PyTorch that led to `node`."""
    for file, line in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if not PurePath(file).is_relative_to(_TORCH):
            return Origin(file=file, line=int(line))
    return None


class GraphRecording(Recording):
    """The graph's source is not running, so `line` stands for it. It starts as the caller's."""

    def __init__(self, seed: Callable[[], int], refuted: Collection[Path]) -> None:
        super().__init__(seed, refuted)
        self.line = super().origin()

    def refuse(self, reason: str, hint: str | None = None) -> NoReturn:
        # What a step of gs.jit can move out of itself, a model leaves to eager mode.
        hint = None if hint and "step" in hint else hint
        self.refusal = self.refusal or refusal(reason, hint, self.line)
        raise self.refusal

    def origin(self, name: str = "") -> Origin:
        return self.line._replace(name=name)


class Interpreter(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, recording: GraphRecording, flow: ControlFlow
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False  # or errors would quote the graph
        self._recording, self._flow = recording, flow

    def run_node(self, n: fx.Node) -> Any:
        self._recording.line = line_of(n) or self._recording.line
        return super().run_node(n)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if str(target) == "prims.fma.default":  # Dynamo's spelling of addcmul_ and its kin
            return args[0] * args[1] + args[2]
        if not isinstance(target, HigherOrderOperator):
            return super().call_function(target, args, kwargs)
        if target.__name__ == "tag_activation_checkpoint":  # the compiler chooses what to keep
            return self._subgraph(*args)
        if target.__name__ == "autograd_function_apply":
            return self._function(*args, **kwargs)
        if target.__name__ in control.NAMES:
            given = (
                partial(self._subgraph, x) if isinstance(x, fx.GraphModule) else x for x in args
            )
            return getattr(self._flow, target.__name__)(*given, **kwargs)
        if target.__name__ == "register_hook":
            tensor, hook, *captured = args
            tensor.register_hook(lambda gradient: self._subgraph(hook, gradient, *captured))
            return tensor
        self._recording.refuse(f"{target.__name__} is not supported")

    def _subgraph(self, module: fx.GraphModule, *args: Any) -> Any:
        return Interpreter(module, self._recording, self._flow).run(*args)

    def _function(
        self,
        forward: fx.GraphModule,
        backward: fx.GraphModule,
        *args: Any,
        non_differentiable_idx: Collection[int],
        dirty_idx: Collection[int] = (),
        **_: Any,
    ) -> Any:
        """An autograd.Function, whose forward Dynamo has made return what it saves as well."""
        run, line = self._subgraph, self._recording.line

        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *args: Any) -> Any:
                returned, ctx.saved = run(forward, *args)
                outputs = [returned] if torch.is_tensor(returned) else returned
                ctx.mark_dirty(*(outputs[n] for n in dirty_idx))
                ctx.mark_non_differentiable(*(outputs[n] for n in non_differentiable_idx))
                self._recording.line = line
                return returned

            @staticmethod
            def backward(ctx: Any, *seeds: Any) -> Any:
                return run(backward, *seeds, *ctx.saved)

        return Function.apply(*args)  # type: ignore[no-untyped-call]
