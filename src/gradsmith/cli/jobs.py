"""What the subcommands do with a model and its data, apart from parsing and printing."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradsmith.cli.data import read_arguments
from gradsmith.cli.models import class_axis, make_loss, read_model
from gradsmith.cli.options import USUAL_LR
from gradsmith.cli.tables import is_table, read_table
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Array, Expr, IRModule, TensorType, Var
from gradsmith.ir.dims import symbols_of
from gradsmith.names import listed
from gradsmith.target import resolve_target
from gradsmith.training import optimizer as optimizers
from gradsmith.training import schedule as schedules
from gradsmith.training.data.batches import EVALUATION_ROWS, TRAINING_ROWS, ArrayBatches
from gradsmith.training.engine.reports import describe_weights, weights_table
from gradsmith.training.engine.store import StateStore
from gradsmith.training.engine.weights import load_weights_file
from gradsmith.training.files.checkpoint import read_settings, read_weights
from gradsmith.training.files.run_state import ScheduleError
from gradsmith.training.lora import alpha_of
from gradsmith.training.schedule import Cosine, Linear, Schedule, Warmup
from gradsmith.training.step.backbone import Backbone, read_backbone
from gradsmith.training.step.builder import weight_entries
from gradsmith.training.step.inference import predict_routine, with_noise_entries
from gradsmith.training.trainer import Trainer

Arrays: TypeAlias = tuple[list[Array], list[Array]]  # inputs and targets

_OPTIMIZERS: dict[str, Callable[..., optimizers.Optimizer]] = {
    "sgd": optimizers.SGD,
    "momentum": partial(optimizers.MomentumSGD, momentum=0.9),
    "adam": optimizers.Adam,
    "adamw": optimizers.AdamW,
    "rmsprop": optimizers.RMSprop,
    "adagrad": optimizers.Adagrad,
    "lion": optimizers.Lion,
    "muon": optimizers.Muon,
}


class Rates(NamedTuple):
    """The options that make a schedule."""

    lr: float
    schedule: str = "constant"
    warmup: int = 0

    def over(self, steps: int) -> float | Schedule:
        if self.schedule == "constant":
            return schedules.warmup(self.lr, self.warmup) if self.warmup else self.lr
        decay = getattr(schedules, self.schedule)(self.lr, max(steps - self.warmup, 1))
        return schedules.warmup(decay, self.warmup)


def stored_rates(path: Path) -> Rates | None:
    """The options that give the schedule in a checkpoint, if there are such."""
    schedule: object = read_settings(path).schedule
    warmup = 0
    if isinstance(schedule, Warmup):
        warmup, schedule = schedule.steps, schedule.lr
    if isinstance(schedule, Linear):
        return Rates(schedule.lr, "cosine" if isinstance(schedule, Cosine) else "linear", warmup)
    return Rates(schedule, warmup=warmup) if isinstance(schedule, float) else None


class Job:
    """A trainer for a model's file, and the way from data files to its arguments."""

    def __init__(
        self,
        model: Path | IRModule,
        loss: str,
        axis: int | None,
        weights: Path | None,
        data: Sequence[Path] = (),
        input_keys: Sequence[str] | None = None,
        target_keys: Sequence[str] | None = None,
        optimizer: str = "adam",
        lr: float | None = None,
        weight_decay: float | None = None,
        **options: Any,
    ) -> None:
        module = read_model(model) if isinstance(model, Path) else model
        decay = {} if weight_decay is None else {"weight_decay": weight_decay}
        rule = _OPTIMIZERS[optimizer](USUAL_LR if lr is None else lr, **decay)
        self._keys = input_keys or (), target_keys or ()
        made = make_loss(loss, axis, partial(self._class_axis, module, data))
        self.trainer = Trainer.create(module, made, rule, **options)
        if weights:
            self.trainer.load_params(weights)

    def _class_axis(self, module: IRModule, data: Sequence[Path]) -> int:
        backbone = read_backbone(module)
        shape, labels = backbone.predictions[0].shape, None
        if data and len(shape) > 2 and not is_table(data):
            targets = [Var("targets", TensorType((), "int64"))]  # only its name is read
            labels = read_arguments(data, backbone.inputs, targets, *self._keys)[1][0].shape
        return class_axis(shape, labels)

    def resume(self, path: Path, **overrides: float | None) -> None:
        """Load a saved run, and set those of its hyperparameters that the command line gives."""
        try:
            self.trainer.load(path)
        except ScheduleError as error:
            if overrides["lr"] is None:
                error.hint = "pass --lr to go on without it"
                raise
            self.trainer.load(path, keep_schedule=True)
        known = self.trainer.hyperparameters
        self.trainer.set_hyperparameters(
            {name: x for name, x in overrides.items() if x is not None and name in known}
        )

    def read(self, paths: Sequence[Path]) -> Arrays:
        params = self.trainer.inputs, self.trainer.targets
        if is_table(paths):  # the names of its columns go into the trainer's checkpoints
            return read_table(paths[0], *params, *self._keys, self.trainer._run.columns.names)
        return read_arguments(paths, *params, *self._keys)

    def batches(self, arrays: Arrays, size: int | None, drop_last: bool = False) -> ArrayBatches:
        params, values = (*self.trainer.inputs, *self.trainer.targets), [*arrays[0], *arrays[1]]
        return ArrayBatches(params, values, size, TRAINING_ROWS, drop_last)

    def epoch_steps(self, batches: ArrayBatches, accumulate: int) -> int:
        return math.ceil(batches.for_training(self.trainer._engine.step.train).count / accumulate)

    def first_batch(self, arrays: Arrays, batch_size: int | None) -> tuple[Any, Any]:
        _, values = next(self.batches(arrays, batch_size).batches())
        return values[: len(arrays[0])], values[len(arrays[0]) :]


def named_sizes(pairs: Sequence[str]) -> dict[str, int]:
    """Sizes from texts such as `batch=32`."""
    sizes = {}
    for pair in pairs:
        found = re.fullmatch(r"(.+)=([0-9]{1,19})", pair)
        if not found or found[1] in sizes:
            raise InvalidValueError(f"expected NAME=SIZE, once for each name, but got {pair!r:.80}")
        sizes[found[1]] = int(found[2])
    return sizes


def read_trained(model: Path, weights: Path | None) -> IRModule:
    """The model with every weight given, by its own file or by `weights`. None is drawn."""
    module = read_model(model)
    aliases = read_backbone(module).aliases
    known = {*module.weights, *(read_weights(weights) if weights else ())}
    if missing := [name for name, others in aliases.items() if known.isdisjoint((name, *others))]:
        raise InvalidValueError(
            f"there are no values for {listed(missing)}", hint="give a checkpoint with --weights"
        )
    return module


def predictions(
    model: Path,
    weights: Path | None,
    data: Sequence[Path],
    keys: Sequence[str],
    target_keys: Sequence[str],
    batch_size: int | None,
) -> dict[str, Array]:
    """The model's results for all rows of `data`, by name."""
    module = read_trained(model, weights)
    backbone = read_backbone(module)
    routine = predict_routine(backbone)
    entries = with_noise_entries(weight_entries(backbone), routine)
    store = StateStore(entries, routine, CompileOptions(resolve_target("native")))
    store.take_weights(module)
    names = load_weights_file(store, weights, alpha_of(module)).columns if weights else {}
    if is_table(data):
        arrays, _ = read_table(data[0], backbone.inputs, (), keys, target_keys, dict(names))
    else:
        arrays, _ = read_arguments(data, backbone.inputs, (), keys)
    batches = ArrayBatches(backbone.inputs, arrays, batch_size, EVALUATION_ROWS)
    axes = [_axis_of_rows(backbone, each) for each in backbone.predictions]
    if batches.count != 1 and None in axes:
        raise ShapeError(
            "the model gives a result with no axis of rows, which cannot be joined over batches",
            hint=f"pass --batch-size {batches.rows}",
        )
    program = store.program(routine)
    results = [program(store.memory, *values) for _, values in batches.batches()]
    columns = zip(*(each if isinstance(each, tuple) else (each,) for each in results), strict=True)
    joined = (
        np.concatenate(parts, axis) if len(parts) > 1 else parts[0]
        for parts, axis in zip(columns, axes, strict=True)
    )
    return dict(zip(_output_names(backbone), joined, strict=True))


def _axis_of_rows(backbone: Backbone, prediction: Expr) -> int | None:
    """The axis that grows with the batch. In a model of fixed size, we take it to be the first."""
    rows = set(symbols_of(next(x.shape[:1] for x in backbone.inputs if x.ndim)))
    sizes = enumerate(prediction.shape)
    return next((axis for axis, size in sizes if not rows or rows & set(symbols_of([size]))), None)


def _output_names(backbone: Backbone) -> list[str]:
    count = len(backbone.predictions)
    return ["predictions"] if count == 1 else [f"predictions_{i}" for i in range(count)]


def describe(module: IRModule) -> tuple[dict[str, Any], str]:
    """A model's inputs, outputs and weights, as plain data and as text."""
    backbone = read_backbone(module)
    weights = describe_weights(weight_entries(backbone))
    groups: dict[str, list[tuple[str, Expr]]] = {
        "input": [(var.name_hint, var) for var in backbone.inputs],
        "output": list(zip(_output_names(backbone), backbone.predictions, strict=True)),
    }
    data = {
        f"{kind}s": [
            {
                "name": name,
                "dtype": value.dtype,
                "shape": [size if isinstance(size, int) else str(size) for size in value.shape],
            }
            for name, value in pairs
        ]
        for kind, pairs in groups.items()
    }
    lines = [f"{kind} {name}: {x.type}" for kind, pairs in groups.items() for name, x in pairs]
    return data | {"weights": weights}, "\n".join([*lines, "", weights_table(weights)])
