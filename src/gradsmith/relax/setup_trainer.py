"""SetupTrainer: writing a step into a module as functions."""

from collections.abc import Sequence

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import Function, IRModule, Tuple, Type, Var, const
from gradsmith.ops.branches import provided
from gradsmith.passes.autodiff.reverse import Gradient
from gradsmith.passes.mode import set_mode
from gradsmith.relax.append_loss import AppendLoss
from gradsmith.training.loss import Loss
from gradsmith.training.optimizer import Optimizer
from gradsmith.training.step.backbone import Backbone, read_backbone
from gradsmith.training.step.builder import StepOptions, build_step, plan_optimizer
from gradsmith.training.step.objective import Objective, make_objective
from gradsmith.training.step.stored import train_step


class SetupTrainer:
    """The pass that makes a backbone's module ready for `Trainer`.

    It adds `backbone_loss`, `backbone_loss_adjoint` and `optimizer`, the three fused into
    `train_step`, and `eval_step`. `loss_args` are the types of the loss's arguments, predictions
    first. `legalize` is Relax's and changes nothing, since compiling does that work.
    """

    def __init__(
        self,
        loss: Loss | Function,
        optimizer: Optimizer,
        loss_args: Sequence[Type | Var],
        legalize: bool = False,
    ) -> None:
        if not isinstance(loss, Loss | Function):
            raise InvalidTypeError(f"SetupTrainer takes a Loss or a Function, not {loss!r:.80}")
        if loss_args is None:
            raise InvalidTypeError("loss_args must be a list of types, not None")
        self.loss, self.optimizer, self.loss_args = loss, optimizer, loss_args

    def __call__(self, module: IRModule) -> IRModule:
        backbone = read_backbone(module)
        objective = make_objective(backbone, self.loss, self.loss_args)
        plan = plan_optimizer(backbone, self.optimizer)
        step = build_step(backbone, objective, plan, StepOptions())
        idle = {param for param in backbone.trainable if param.name_hint not in step.train.writes}
        optimizer = self.optimizer._adopt(backbone.trainable, plan.sparing(idle))

        loss = self.loss(*self.loss_args) if isinstance(self.loss, Loss) else self.loss
        trained = _in_mode(_as_trained(module, backbone, objective), training=True)
        training = module.with_functions({"backbone": trained})
        training = AppendLoss("backbone", loss, objective.prediction_num)(training)
        names = [param.name_hint for param in backbone.trainable]
        params = training["backbone_loss"].params[len(backbone.inputs) :]
        chosen = [x for x in params[: module.attrs["param_num"]] if x.name_hint in names]
        training = Gradient("backbone_loss", chosen)(training)

        evaluate = step.evaluate().graph
        functions = {
            "backbone": _in_mode(module, training=False),
            "optimizer": optimizer.get_function(),
            "train_step": train_step(step),
            "eval_step": Function(evaluate.params, evaluate.result, name="eval_step"),
        }
        training = training.with_functions(functions).with_attr("input_num", len(backbone.inputs))
        return training.with_attr("optim_state", optimizer.state)


def _as_trained(module: IRModule, backbone: Backbone, objective: Objective) -> IRModule:
    """The module, giving logits to a loss that takes them, and reading each view out of its base
    so that their gradients add up."""
    first, *others = backbone.predictions
    scores = objective.arguments(backbone.predictions)[0]
    if not backbone.views and scores is first:
        return module
    predictions = provided(backbone.conditions, Tuple([scores, *others])).args
    function, results = module["backbone"], [*predictions, *backbone.new_states]
    own = {var.name_hint: var for var in (*backbone.params, *backbone.states)}
    weights = function.params[len(backbone.inputs) :]
    params = [*backbone.inputs, *(own.get(var.name_hint, var) for var in weights)]
    result = Tuple(results) if len(results) > 1 else results[0]
    tied = Function(params, result, attrs=function.attrs, name=function.name)
    return module.with_functions({"backbone": tied})


def _in_mode(module: IRModule, training: bool) -> Function:
    """`backbone` as one block, in one mode. Taking no seed, it has one fixed dropout mask."""
    function = module["backbone"]
    params, result = module.graph("backbone")
    changed = set_mode(result, training, const(0, "int64") if training else None)
    if changed is result and [block.dataflow for block in function.blocks] == [True]:
        return function
    return Function(params, changed, attrs=function.attrs, name=function.name)
