"""What the commands share: telling given options from defaults, and printing."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer import Context

from gradsmith.files import json_safe


def is_given(context: Context, option: str) -> bool:
    source = context.get_parameter_source(option)
    return source is not None and source.name != "DEFAULT"


@contextmanager
def plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_: print(f"gradsmith: {text}", file=sys.stderr)
        yield


def as_lines(result: dict[str, Any]) -> str:
    return "\n".join(
        f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}"
        for name, value in result.items()
    )


def print_result(as_json: bool, result: dict[str, Any], text: str) -> None:
    print(json.dumps(json_safe(result)) if as_json else text)
