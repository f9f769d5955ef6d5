"""What the library's functions return. Programs depend on the numbers, so none may change."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Self

from gradsmith.ir import Call, Requirement
from gradsmith.lower.plan import Skipped
from gradsmith.ops import op
from gradsmith.ops.primitives.counts import check_size
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.primitives.guards import check_decision
from gradsmith.ops.primitives.markers import Check


class Status(IntEnum):
    meaning: str  # as the header explains it

    def __new__(cls, number: int, meaning: str) -> Self:
        status = int.__new__(cls, number)
        status._value_, status.meaning = number, meaning
        return status

    OK = 0, "success"
    BAD_ARGUMENT = 1, "a null or misaligned pointer, or a bad rate or number of workers"
    BAD_DIMS = 2, "the dimensions do not suit the model, or are too large to address"
    BAD_SIZE = 3, "a buffer is too short, or a new weight is not of the weight's size"
    OUT_OF_RANGE = 4, "a label, an index or a sampler's argument is out of range"
    NOT_FINITE = 5, "the loss or the gradient norm is NaN or infinite"
    NOT_LOADED = 6, "nothing has been loaded into the state memory"
    NO_SUCH_WEIGHT = 7, "no weight has that name"
    READ_ONLY = 8, "the weight is frozen"
    CORRUPT = 9, "the file or the frozen block is damaged, cut short or of another kind"
    OTHER_VERSION = 10, "the file is in another version of the format"
    OTHER_MODEL = 11, "the file, or the frozen block, belongs to another model or optimizer"
    UPDATE_SKIPPED = 12, "all was updated but the elements that would not have been finite"
    OTHER_BRANCH = 13, "a condition on a tensor is not as it was when the model was traced"


def status_of(failure: Call | Requirement | Skipped) -> Status:
    """The code for one of `Plan.failures`."""
    if isinstance(failure, Requirement):
        return Status.BAD_DIMS
    if isinstance(failure, Skipped):
        return Status.UPDATE_SKIPPED
    if failure.op is check_size:
        return Status.OUT_OF_RANGE
    if failure.op is check_decision:
        return Status.OTHER_BRANCH
    return (
        Status.OUT_OF_RANGE if failure.op in (op.check_index, check_domain) else Status.NOT_FINITE
    )


def culprits_of(failure: Call | Requirement | Skipped) -> Sequence[str]:
    """The names that the first word of scratch memory counts into, from one, after `failure`."""
    if isinstance(failure, Call):
        return Check.of(failure).culprits()
    return failure.names if isinstance(failure, Skipped) else ()
