"""A script's text: reading it from a string or from Python's files, and pointing into it."""

from __future__ import annotations

import ast
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

from gradsmith.errors import Error, InvalidTypeError, ScriptError
from gradsmith.ir import Origin
from gradsmith.script import limits

Definition = ast.FunctionDef | ast.ClassDef

_LONGEST_QUOTE = 200


class ScriptText:
    def __init__(self, text: str, filename: str) -> None:
        self.text, self.filename = text, filename
        self._placed: Error | None = None

    @staticmethod
    def from_text(text: Any, filename: str) -> ScriptText:
        """Text as editors save it: with any line ending, a byte-order mark, tabs or a margin."""
        if isinstance(text, bytes):
            marked = text[:2] in (b"\xff\xfe", b"\xfe\xff")
            try:
                text = text.decode("utf-16" if marked else "utf-8")
            except UnicodeDecodeError as error:
                raise ScriptError(f"this is not text: {error}", where=filename) from None
        if not isinstance(text, str):
            raise InvalidTypeError(
                f"parse takes the text of a script, not {text!r:.80}",
                hint="for a file, pass its contents",
            )
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        try:
            limits.check_text(text)
        except Error as error:
            error.where = filename
            raise
        if "\t" in text:
            text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), text)
        first = re.search(r"(?m)^( *+)[^#\s]", text)
        if first and first[1]:
            text = re.sub(f"(?m)^ {{{len(first[1])}}}", "", text)
        return ScriptText(text, filename)

    @cached_property
    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):  # about escapes, in Python's words
                return ast.parse(self.text)
        except SyntaxError as error:
            raise ScriptError(error.msg, where=self._quote(error.lineno or 1)) from None
        except (RecursionError, MemoryError):
            message = f"expressions nest too deeply: the limit is {limits.DEEPEST_EXPRESSION}"
            raise ScriptError(message, where=self.filename) from None
        except ValueError as error:
            raise ScriptError(f"this is not text: {error}", where=self.filename) from None

    @cached_property
    def definitions(self) -> list[tuple[Definition, ast.AST]]:
        """Every function and class, with the node that holds it."""
        return [
            (child, parent)
            for parent in ast.walk(self.tree)
            for child in ast.iter_child_nodes(parent)
            if isinstance(child, Definition)
        ]

    def origin(self, node: ast.stmt) -> Origin:
        return Origin(file=self.filename, line=node.lineno)

    def place(self, error: Exception, node: Any) -> Error:
        """`error` as one of ours that points at `node`, unless it points inside it already."""
        if isinstance(error, RecursionError):
            error = ScriptError("the script nests too deeply")
        elif not isinstance(error, Error):
            cause, error = error, ScriptError(f"{type(error).__name__}: {error!s:.400}")
            error.__cause__ = cause
        if error is not self._placed:
            error.where, self._placed = self._quote(node.lineno), error
        # The parser's own frames say nothing about a fault in the text; an op's frames may.
        return error.with_traceback(None) if isinstance(error, ScriptError) else error

    @contextmanager
    def at(self, node: Any) -> Iterator[None]:
        """A context whose errors point at `node`."""
        try:
            yield
        except Exception as error:
            placed = self.place(error, node)
            raise placed from placed.__cause__

    def _quote(self, number: int) -> str:
        lines = self.text.split("\n", number)
        line = lines[number - 1].strip() if 0 < number <= len(lines) else ""
        short = line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}..."
        return f"{self.filename}:{number}{short and ': '}{short}"


def first_line(node: Definition) -> int:
    return min(each.lineno for each in (node, *node.decorator_list))


def python_source(filename: str, module_globals: dict[str, Any]) -> ScriptText:
    """The file, notebook cell or `python -c` command that is running; empty if it is lost."""
    linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename, module_globals))
    if not text and filename == "<string>" and sys.argv[:1] == ["-c"]:
        text = sys.orig_argv[-len(sys.argv)]
    return _cached_source(text, filename)


_cached_source = lru_cache(maxsize=4)(ScriptText)
