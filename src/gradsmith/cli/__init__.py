"""The `gradsmith` command."""

import io
import os
import sys
from collections.abc import Sequence

import typer

from gradsmith.cli.commands import app
from gradsmith.errors import Error

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. A fault is one line on standard error."""
    args = list(sys.argv[1:] if args is None else args) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows lacks most letters
    try:
        status = typer.main.get_command(app).main(args, "gradsmith", standalone_mode=False)
        sys.stdout.flush()
    except Error as error:
        place = f"{error.where}: " if error.where else ""
        return _fail(place + error.message + (f" ({error.hint})" if error.hint else ""))
    except BrokenPipeError:
        # The reader has all that it wants. Python would complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, MemoryError) as error:
        return _fail(str(error) or "out of memory")
    except Exception as error:
        # Typer's releases disagree on where the class of usage errors lives.
        if not hasattr(error, "format_message"):
            raise
        return _fail(f"{error.format_message()} (see --help)", status=2)
    return status if isinstance(status, int) else 0


def _fail(message: str, status: int = 1) -> int:
    line = " ".join(part.strip() for part in message.splitlines())
    shown = "".join(c if c.isprintable() else "?" for c in line)
    print("gradsmith: error:", shown, file=sys.stderr)
    return status
