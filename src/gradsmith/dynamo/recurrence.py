"""Having Dynamo keep recurrent layers in the graphs of this backend, and of no other."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import config
from torch._dynamo.repro.after_dynamo import WrapBackendDebug

from gradsmith.frontends.torch.recurrence import whole_recurrent_layers


@contextmanager
def _tracing_recurrent_layers() -> Iterator[None]:
    with config.patch(allow_rnn=True), whole_recurrent_layers():
        yield


def take_recurrent_layers(backend: Any) -> None:
    """Give `backend` the context that Dynamo enters around a compiled call.

    Dynamo looks for it on a wrapper, to which `torch.compile` does not pass it on.
    """

    def missing_attribute(wrapper: Any, name: str) -> Any:
        if name == "backend_ctx_ctor":
            inner = wrapper._torchdynamo_orig_backend
            if getattr(inner, "compiler_fn", inner) is backend:
                return _tracing_recurrent_layers
        raise AttributeError(f"{type(wrapper).__name__!r} object has no attribute {name!r}")

    WrapBackendDebug.__getattr__ = missing_attribute  # type: ignore[attr-defined]
