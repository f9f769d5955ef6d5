"""What a trace needs so that the experts of a mixture arrive as grouped products."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import _meta_registrations


def inferring_grouped_products() -> AbstractContextManager[Any]:
    rule = _in_any_dtype(_meta_registrations._meta_grouped_mm_common)
    return patch.object(_meta_registrations, "_meta_grouped_mm_common", rule)


@contextmanager
def grouping_experts() -> Iterator[None]:
    """For an import, which has one trace for all batches."""
    library: Any = sys.modules.get("transformers.integrations.moe")
    forms: Any = getattr(library, "ALL_EXPERTS_FUNCTIONS", {})
    with inferring_grouped_products(), ExitStack() as stack:
        if torch.compiler.is_compiling() and "grouped_mm" in forms:
            # Hugging Face's "eager" experts are a Python loop over those that a batch has reached.
            # The library declares its grouped form to compute the same.
            if "eager" not in forms:
                stack.enter_context(patch.dict(forms._local_mapping, eager=forms["grouped_mm"]))
            # While exporting, it would put an op of its own, with a backward rule, in ATen's place.
            stack.enter_context(
                patch.object(library, "_can_use_grouped_mm", lambda *_: True, create=True)
            )
        yield


def _in_any_dtype(rule: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch runs `grouped_mm` on the CPU in any dtype, but infers its shape only in bfloat16."""

    def infer(a: torch.Tensor, b: torch.Tensor, **options: Any) -> Any:
        if options.get("scale_a") is not None or a.dtype != b.dtype or b.ndim != 3:
            return rule(a, b, **options)
        if a.shape[-1] != b.shape[-2]:
            raise RuntimeError(f"grouped_mm cannot multiply the shapes {a.shape} and {b.shape}")
        return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=options.get("out_dtype") or a.dtype)

    return lambda *args, **options: (infer if len(args) == 2 else rule)(*args, **options)
