"""Python's questions about sizes that depend on data, such as `if len(x[mask]):`."""

from typing import Any

import sympy  # type: ignore[import-untyped]
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from gradsmith.capture.python.observer import unobserved
from gradsmith.capture.recording import Recording
from gradsmith.ir import const
from gradsmith.ir.dims import provably_nonnegative
from gradsmith.ops import op


class DecidingShapes(ShapeEnv):
    """Where PyTorch has no answer, the example's becomes a decision, as a branch on a tensor is."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=True)
        self._step = recording

    def _ignore_fresh_unbacked_symbols_tls(self) -> bool:
        return True  # or the next decomposition would be asked to account for them

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            with unobserved():
                return sympy.sympify(self._decided(sym_node))

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Two counts that are found equal have one spelling from then on."""
        holds = super().guard_or_defer_runtime_assert(orig_expr, *args, **kwargs)
        sizes = self._step.sizes
        is_equality = holds and isinstance(orig_expr, sympy.Eq)
        if is_equality and all(str(side) in sizes.counts.by_symbol for side in orig_expr.args):
            sizes.assume(str(orig_expr))
        return holds

    def _decided(self, node: Any) -> Any:
        recording, sizes = self._step, self._step.sizes
        if node.pytype is float:
            return recording.decide(sizes.real(node.expr))
        if node.pytype is int:
            size = recording.decide(recording.size(node.expr))
            self.guard_or_defer_runtime_assert(sympy.Eq(node.expr, size), "a size in Python")
            return size
        margin = sizes.margin(node.expr)
        if provably_nonnegative(margin) or provably_nonnegative(-margin - 1):
            holds = provably_nonnegative(margin)
        else:
            holds = recording.decide(recording.shared(margin, lambda: op.dim_value(margin) >= 0))
        self.guard_or_defer_runtime_assert(node.expr if holds else sympy.Not(node.expr), "a branch")
        return holds

    def finish(self) -> None:
        """Add the counts to the recording's checks, with all that PyTorch has assumed of them."""
        recording, counts = self._step, self._step.sizes.counts
        for assertions in self.deferred_runtime_asserts.values():
            for assertion in assertions:
                recording.sizes.assume(str(assertion.expr))
        recording.checks += counts.definitions
        for text, margin in counts.conditions.items():
            recording.checks.append(op.require(const(True), margin, f"the step needs {text}"))
