"""A step as functions of a module, which is how SetupTrainer hands it to a trainer."""

from functools import partial

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir import Function, Graph, IRModule, Tuple
from gradsmith.ir.graph import field
from gradsmith.ir.routine import Role, Routine, StateVar
from gradsmith.training.step.backbone import read_backbone
from gradsmith.training.step.inference import infer_routine, predict_routine, with_noise_entries
from gradsmith.training.step.routines import WEIGHTS, Step


def train_step(step: Step) -> Function:
    """`(inputs..., targets..., entries...) -> (loss, the entries that change...)`."""
    graph, reads, writes, *_ = step.train
    names = set(reads.values())
    attrs = {
        "optimizer": step.optimizer,
        "entries": tuple(
            (entry.name, str(entry.role), entry.start, entry.like or "", entry.aliases)
            for entry in step.entries
            if entry.name in names
        ),
        "writes": tuple(writes),
    }
    if spared := tuple((entry.name, entry.spared) for entry in step.entries if entry.spared):
        attrs["spared"] = spared
    result = Tuple([graph.result, *writes.values()])
    return Function(graph.params, result, attrs=attrs, name="train_step")


def read_step(module: IRModule) -> Step:
    """The step that SetupTrainer wrote into `module`."""
    if not isinstance(module, IRModule):
        raise InvalidTypeError(f"a trainer runs an IRModule, not a {type(module).__name__}")
    if "train_step" not in module or "entries" not in module["train_step"].attrs:
        raise InvalidValueError(
            "the module has no train_step from SetupTrainer",
            hint="apply gs.SetupTrainer to it, or use Trainer.create",
        )
    attrs = module["train_step"].attrs
    params, result = module.graph("train_step")
    kept = list(zip(params[-len(attrs["entries"]) :], attrs["entries"], strict=True))
    backbone, spared = read_backbone(module), dict(attrs.get("spared", ()))
    entries = tuple(
        StateVar(name, var.tensor_type, Role(role), start, like or None, tuple(aliases))._replace(
            views=backbone.views_of(name), spared=tuple(spared.get(name, ()))
        )
        for var, (name, role, start, like, aliases) in kept
    )
    reads = {var: row[0] for var, row in kept}
    writes = {name: field(result, index) for index, name in enumerate(attrs["writes"], 1)}
    train = Routine(Graph(params, field(result, 0)), reads, writes)

    names = [entry.name for entry in entries if entry.role in WEIGHTS]
    graph = module.graph("eval_step")
    evaluate = Routine(graph, dict(zip(graph.params[-len(names) :], names, strict=True)), {})
    predict = predict_routine(backbone)
    entries, infer = with_noise_entries(entries, predict), partial(infer_routine, backbone)
    return Step(attrs["optimizer"], entries, train, predict, infer, lambda: evaluate)
