"""The trace of a model: from our own recorder if the model is ordinary, or else by torch.export."""

from functools import partial

from torch import Tensor, nn
from torch.export import ExportedProgram

from gradsmith.frontends.torch.branches import asserting_checks
from gradsmith.frontends.torch.capture import Flattened, ImpossibleDraws, borrowed, capture
from gradsmith.frontends.torch.dataflow import undoing_writes
from gradsmith.frontends.torch.draws import refusing_draws
from gradsmith.frontends.torch.examples import Example
from gradsmith.frontends.torch.experts import grouping_experts
from gradsmith.frontends.torch.lengths import LengthError
from gradsmith.frontends.torch.reads import note_unseen_reads, watched
from gradsmith.frontends.torch.recorded import RecordedProgram
from gradsmith.frontends.torch.recorder import record
from gradsmith.frontends.torch.snapshot import ModelSnapshot
from gradsmith.frontends.torch.state import refuse_state
from gradsmith.frontends.torch.surrogates import Surrogates


def program_of(
    model: nn.Module, example: Example, evaluating: bool
) -> RecordedProgram | ExportedProgram:
    """The trace of `model`, in its own mode or as it is when `evaluating`."""
    try:
        program = _recorded(model, example, evaluating)
    except LengthError:
        example.size_use.calls_len = True
        program = _recorded(model, example, evaluating)
    if program is not None:
        return program
    note_unseen_reads()
    return capture(model, example, evaluating)


def _recorded(model: nn.Module, example: Example, evaluating: bool) -> RecordedProgram | None:
    flattened, weights = Flattened(model, example), [*model.parameters(), *model.buffers()]
    known, symbolic = set(map(id, weights)), [each.axes for each in example.inputs]

    def run(tensors: list[Tensor]) -> list[Tensor]:
        sizes = example.size_use.watching(tensors)
        with (
            sizes,
            asserting_checks(),
            grouping_experts(),
            watched(),
            ImpossibleDraws(),
            Surrogates(),
        ):
            return flattened.results(tensors)

    with borrowed(model, example, evaluating) as found:
        holds_more = any(id(x) not in known and name[-5:] != ".grad" for name, x in found.tensors)
        if holds_more or found.has_iterator or _has_backward_hooks(model, weights):
            return None
        try:
            with refusing_draws():
                program = record(flattened, run, example.tensors(), symbolic)
        except LengthError:
            raise
        except Exception:  # torch.export either follows it, or says what is wrong
            return None
        keeps_state = any(not (evaluating and key == "training") for _, key in found.changes())
    if keeps_state:
        program.modes.matters = True  # a later call may read a mode that the first does not
        with borrowed(model, example, evaluating), undoing_writes(weights), watched():
            snapshot = partial(ModelSnapshot, model, *example.constants)
            refuse_state(model, flattened.results, example.tensors(), snapshot)
    return program


def _has_backward_hooks(model: nn.Module, weights: list[Tensor]) -> bool:
    shared = nn.modules.module
    return bool(
        shared._global_backward_hooks
        or shared._global_backward_pre_hooks
        or any(each._backward_hooks or each._backward_pre_hooks for each in model.modules())
        or any(x._backward_hooks or x._post_accumulate_grad_hooks for x in weights)
    )
