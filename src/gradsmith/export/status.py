"""What the library's functions return. Programs depend on the numbers, so none may change."""

from collections.abc import Sequence
from enum import IntEnum

from gradsmith.ir import Call
from gradsmith.lower.plan import Skipped
from gradsmith.ops import op
from gradsmith.ops.definition import Requirement
from gradsmith.ops.primitives.markers import Check


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_DIMS = 2
    BAD_SIZE = 3
    OUT_OF_RANGE = 4
    NOT_FINITE = 5
    NOT_LOADED = 6
    NO_SUCH_WEIGHT = 7
    READ_ONLY = 8
    CORRUPT = 9
    OTHER_VERSION = 10
    OTHER_MODEL = 11
    UPDATE_SKIPPED = 12


MEANINGS = {
    Status.OK: "success",
    Status.BAD_ARGUMENT: "a null or misaligned pointer, or a bad rate or number of workers",
    Status.BAD_DIMS: "the dimensions do not suit the model, or are too large to address",
    Status.BAD_SIZE: "a buffer is too short, or a new weight is not of the weight's size",
    Status.OUT_OF_RANGE: "a label or an index is out of range",
    Status.NOT_FINITE: "the loss or the gradient norm is NaN or infinite",
    Status.NOT_LOADED: "nothing has been loaded into the state memory",
    Status.NO_SUCH_WEIGHT: "no weight has that name",
    Status.READ_ONLY: "the weight is frozen",
    Status.CORRUPT: "the file or the frozen block is damaged, cut short or of another kind",
    Status.OTHER_VERSION: "the file is in another version of the format",
    Status.OTHER_MODEL: "the file, or the frozen block, belongs to another model or optimizer",
    Status.UPDATE_SKIPPED: "all was updated but the elements that would not have been finite",
}


def status_of(failure: Call | Requirement | Skipped) -> Status:
    """The code for one of `Plan.failures`."""
    if isinstance(failure, Requirement):
        return Status.BAD_DIMS
    if isinstance(failure, Skipped):
        return Status.UPDATE_SKIPPED
    return Status.OUT_OF_RANGE if failure.op is op.check_index else Status.NOT_FINITE


def culprits_of(failure: Call | Requirement | Skipped) -> Sequence[str]:
    """The names that the first word of scratch memory counts into, from one, after `failure`."""
    if isinstance(failure, Call):
        return Check.of(failure).culprits()
    return failure.names if isinstance(failure, Skipped) else ()
