"""The errors that users see. `assert` is for our own bugs."""


class Error(RuntimeError):
    """A fault in what gradsmith was given: where it is, what was found, and what to try."""

    def __init__(self, message: str, *, hint: str | None = None, where: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.where = where

    def __str__(self) -> str:
        lines = [self.where, self.message, self.hint and f"hint: {self.hint}"]
        return "\n".join(line for line in lines if line)


class InvalidValueError(Error, ValueError):
    """An argument of the right kind has a value that cannot be used."""


class InvalidTypeError(Error, TypeError):
    """An argument is of the wrong kind or dtype, or arguments are missing."""


class ShapeError(InvalidValueError):
    """Shapes do not fit together."""


class UndecidableError(ShapeError):
    """A comparison of symbolic dimensions depends on their values."""


class ScriptError(InvalidValueError):
    """Script text is malformed."""


class OutOfRangeError(Error, IndexError):
    """An index or a label lies outside its axis."""


class NonFiniteError(Error, FloatingPointError):
    """A loss, a gradient or a new weight is NaN or infinite."""


class SkippedUpdateError(NonFiniteError):
    """A step was taken, except for the elements that would have become NaN or infinite."""


class DecisionError(Error):
    """Python took a value from a tensor while it was traced, and this call has another."""

    number = 0  # of the decision, in the order of the trace


class UnsupportedError(Error, NotImplementedError):
    """The request is meaningful, but gradsmith cannot carry it out."""


class OutOfMemoryError(Error, MemoryError):
    """A plan needs more memory than there is, or than was allowed."""
