"""The trainer: a compiled step, the state that it updates, and everything around one step."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Self, TypeVar, cast, overload

from numpy import ndarray

from gradsmith.distributed.config import ParallelConfig
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from gradsmith.files import PathLike
from gradsmith.frontends.extras import require_extra
from gradsmith.ir import Array, IRModule, Type, Var
from gradsmith.ir.routine import Role
from gradsmith.names import suggestion
from gradsmith.ops.strided import VIEWS
from gradsmith.runtime.platform.locks import LongLock
from gradsmith.runtime.program import Program
from gradsmith.target import Target, resolve_target
from gradsmith.training.data.batches import EVALUATION_ROWS, TRAINING_ROWS, ArrayBatches, DataReader
from gradsmith.training.engine import initial, reports, weights
from gradsmith.training.engine.engine import Engine
from gradsmith.training.engine.mesh import choose_mesh, make_engine
from gradsmith.training.engine.reports import Profile, Summary
from gradsmith.training.files.run_state import RunState
from gradsmith.training.fit.evaluation import evaluate
from gradsmith.training.fit.history import History
from gradsmith.training.fit.logs import log_paths
from gradsmith.training.fit.loop import Callback, Fit
from gradsmith.training.fit.metrics import Metrics, as_metrics
from gradsmith.training.fit.monitor import Monitor
from gradsmith.training.lora import without_adapters
from gradsmith.training.optimizer import Optimizer
from gradsmith.training.schedule import Schedule
from gradsmith.training.settings import as_count, as_hyperparameter
from gradsmith.training.step.backbone import Backbone, read_backbone
from gradsmith.training.step.builder import StepOptions, build_step, plan_optimizer
from gradsmith.training.step.mapped import as_stored, in_files, mappable, with_mapped
from gradsmith.training.step.objective import LossLike, make_objective
from gradsmith.training.step.returns import as_returns
from gradsmith.training.step.routines import HYPER, LR, PARAMETERS, STEP, Step
from gradsmith.training.step.stored import read_step
from gradsmith.training.step.ties import TrainedApartError
from gradsmith.training.step.unlabelled import without_loss

_Method = TypeVar("_Method", bound=Callable[..., Any])
# What a copy or a pickle is made from: a way to a new engine, its arrays, and the run. It holds no
# native code: that engine compiles, or reads the cache, when used.
_Snapshot = tuple[Callable[[], Engine], dict[str, Array], RunState]


def _together(method: _Method) -> _Method:
    """A method that raises on every rank if it does on one."""

    @wraps(method)
    def wrapper(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        with self._engine.failing_together():
            return method(self, *args, **kwargs)

    return cast(_Method, wrapper)


class Trainer:
    """Trains a module from `SetupTrainer`, compiled as `vm` is. `Trainer.create` is the short way.

    It starts from the module's weights. The rest are zeroed or, with `zero_init_param_state=False`,
    must be set before the first call. `inputs` and `targets` are the variables that `update` takes,
    with their names and types. A copy or a pickle of a trainer shares no state with it.
    """

    # Makes the engine of a model with views as if it had none, for a run that kept them apart.
    _untied: Callable[[], Engine] | None = None

    def __init__(
        self,
        train_mod: IRModule,
        vm: Any,
        device: Any,
        zero_init_param_state: bool = True,
    ) -> None:
        if not hasattr(vm, "executable"):
            raise InvalidTypeError(f"vm must be a VirtualMachine, not {vm!r:.80}")
        self._start(Engine(read_step(train_mod), CompileOptions(vm.executable.target)), train_mod)
        if zero_init_param_state:
            self._engine.unset.clear()  # new memory is zeroed

    @classmethod
    def create(
        cls,
        backbone: IRModule,
        loss: LossLike,
        optimizer: Optimizer,
        *,
        trainable: str | Iterable[str] | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        precision: str = "float32",
        memory_limit: int | None = None,
        parallel_config: ParallelConfig | None = None,
        target: str | Target = "native",
        seed: int = 0,
        loss_args: Sequence[Type | Var] | None = None,
    ) -> Self:
        """A trainer for a module's `backbone`. It compiles when it is first used.

        loss: a `Loss`, an IR function, a Python function of our ops or of PyTorch's, a torch
            module, or None if the backbone's first result is its loss. `loss_args` gives its
            arguments' types where they are not inferred.
        trainable: the names or glob patterns of the parameters to train, if not the module's.
        clip_norm: the greatest joint norm of the gradients.
        accumulate: the number of calls of `update` that make one step.
        memory_limit: the bytes that a step must fit in, by recomputing activations if need be.
        parallel_config: the mesh of MPI ranks to train on, if not the loss's.
        seed: of dropout, shuffling, and the weights that the module lacks.
        """
        mesh = choose_mesh(parallel_config, loss)
        if memory_limit is not None:
            memory_limit = as_count("memory_limit", memory_limit)
        options = StepOptions(clip_norm, accumulate, precision, seed)
        if isinstance(trainable, Iterator):
            trainable = list(trainable)

        def engine_for(parts: Backbone) -> Engine:
            parts = as_stored(parts, mapped := mappable(parts, filed))
            objective = make_objective(parts, loss, loss_args)
            step = build_step(parts, objective, plan_optimizer(parts, optimizer), options)
            step = with_mapped(step, mapped)
            if loss is None:
                step = step._replace(unlabelled=without_loss(parts))
            compiling = CompileOptions(resolve_target(target), memory_limit=memory_limit)
            return make_engine(step, compiling, mesh)

        parts, filed = read_backbone(backbone, trainable), in_files(backbone)
        engine = engine_for(parts)
        trainer = cls.__new__(cls)
        if parts.views:
            apart = read_backbone(backbone.with_attr(VIEWS, ()), trainable)
            trainer._untied = partial(engine_for, apart)
        trainer._start(engine, backbone)
        trainer._run.schedule = optimizer.schedule
        if engine.unset:
            for name, value in initial.starting_values(parts, set(engine.unset), seed):
                engine.write({name: value})
        return trainer

    def _start(self, engine: Engine, module: IRModule) -> None:
        with engine.failing_together():
            engine.take_weights(module)
        self._attach(engine, RunState.of(engine, module))

    def _attach(self, engine: Engine, run: RunState) -> None:
        self._engine, self._memory, self._run = engine, engine.memory, run
        self.inputs, self.targets = engine.step.inputs, engine.step.targets
        self._reader = DataReader(engine.step, run.columns, run.untraced)
        self._fitting = LongLock()  # runs share the position, so they take turns
        # The training program, whenever two arrays can go straight to it.
        self._direct: Program | None = None

    def _snapshot(self, step: Step, memo: dict[int, Any] | None = None) -> _Snapshot:
        engine = self._engine
        with engine.lock:
            # The files stay the original's, so that two runs do not write over each other.
            run = copy.deepcopy(replace(self._run, own_files={}), memo)
            arrays = {n: engine.lent(n) for n in engine.entries if n not in engine.unset}
        return partial(make_engine, step, engine.options, engine.config), arrays, run

    def __getstate__(self) -> _Snapshot:
        step = self._engine.step
        # Every routine is built first, since the loss that builds one may be a lambda.
        return self._snapshot(step._replace(evaluate=partial(copy.copy, step.evaluate())))

    def __setstate__(self, state: _Snapshot) -> None:
        new_engine, arrays, run = state
        self._attach(new_engine(), run)
        self._engine.write(arrays)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = type(self).__new__(type(self))
        # Graphs never change, so they are shared.
        other.__setstate__(self._snapshot(self._engine.step, memo))
        return other

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    @overload
    def update(self, inputs: Any, targets: Any = None) -> Array: ...

    @overload
    def update(
        self, inputs: Any, targets: Any = None, returns: str | Sequence[str] = ...
    ) -> Any: ...

    def update(
        self, inputs: Any, targets: Any = None, returns: str | Sequence[str] = "loss"
    ) -> Any:
        """Train on one batch, in one native call, and return its loss before the update.

        Each argument is one array, a sequence of arrays or a dict by name. `returns` names what to
        return instead, alone or in a tuple: "loss", "predictions" or "grad_norm".
        """
        if returns != "loss":
            return self._update_returning(inputs, targets, returns)
        direct = self._direct
        if direct is not None and type(inputs) is ndarray and type(targets) is ndarray:
            return direct(self._memory, inputs, targets)
        with self._engine.failing_together():
            return self._update(self._reader.arguments(inputs, targets))

    @_together
    def _update_returning(self, inputs: Any, targets: Any, returns: str | Sequence[str]) -> Any:
        engine, names = self._engine, as_returns(returns)
        more = tuple(sorted(set(names) - {"loss"}))
        program, arguments = engine.train_returning(more), self._reader.arguments(inputs, targets)
        engine.require_weights()
        with engine.lock:
            if self._run.schedule is not None:
                engine.fill(LR, self.lr)
            results = dict(zip(("loss", *more), program(self._memory, *arguments), strict=True))
        return results[returns] if isinstance(returns, str) else tuple(results[n] for n in names)

    def _update(self, arguments: Sequence[Any]) -> Array:
        engine = self._engine
        engine.require_weights()
        with engine.lock:
            if self._run.schedule is not None:
                engine.fill(LR, self.lr)
            elif len(self.inputs) == len(self.targets) == 1:
                self._direct = engine.train
            loss: Array = engine.train(self._memory, *arguments)
        return loss

    @_together
    def predict(self, *inputs: Any) -> Any:
        """The backbone's predictions in inference mode: an array, or a tuple if it has several.

        A backbone that computes its own loss may be given no labels, and then leaves the loss out.
        """
        engine, params = self._engine, self.inputs
        try:
            values, program = self._reader.for_predicting(inputs, params), engine.predict
        except InvalidTypeError:
            if engine.step.unlabelled is None:
                raise
            params, program = engine.step.unlabelled.backbone.inputs, engine.predict_unlabelled
            values = self._reader.for_predicting(inputs, params)
        engine.require_weights()
        return program(self._memory, *self._run.columns.read(params, values))

    @_together
    def evaluate(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        batch_size: int | None = None,
        metrics: Metrics = None,
    ) -> dict[str, float]:
        """The "loss" over a data set in inference mode, its "accuracy" if it has class labels, and
        `metrics`. It takes arrays or batches as `fit` does, and changes nothing."""
        data = self._reader.batches(inputs, targets, batch_size, EVALUATION_ROWS)
        return evaluate(self._engine, data, as_metrics(metrics))

    @_together
    def fit(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        validation: Any = None,
        metrics: Metrics = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        callbacks: Callback | Iterable[Callback] = (),
        patience: int | None = None,
        resume: bool = True,
        progress: bool = True,
        drop_last: bool = False,
        overwrite: bool = False,
        monitor: str | None = None,
        mode: str | None = None,
        restore_best: bool = False,
        log: PathLike | Iterable[PathLike] | None = None,
        self_contained: bool | None = None,
    ) -> History:
        """Train on arrays, by default shuffled in batches of 32, or on an iterable of batches.

        A run that was stopped, or loaded from a checkpoint that `fit` wrote, carries on where it
        was until it has `epochs` in all, unless `resume` is False or the data are other data.

        validation: a pair (inputs, targets) or an iterable of batches, evaluated every epoch.
        metrics: as for `evaluate`, over `validation` or else the training data.
        checkpoint: where to save after every epoch, every `checkpoint_every` batches, and on an
            error, Ctrl-C or SIGTERM.
        callbacks: functions of an `Event`, called after each batch and epoch. True stops the run.
        patience: end the run after so many epochs without a new best value of `monitor`.
        drop_last: leave out a last batch that is short.
        overwrite: let `checkpoint` be a file that this trainer has neither loaded nor written.
        monitor: the name in the history that ranks epochs, by default the (validation) loss.
        mode: "min" or "max", whichever is better of a metric of your own.
        restore_best: when the run ends, go back to the weights of its best epoch.
        log: a .csv file for each epoch's metrics, a folder for TensorBoard, or several of them.
        self_contained: as for `save`.
        """
        self._engine.require_weights()
        data = self._reader.batches(inputs, targets, batch_size, TRAINING_ROWS, drop_last)
        if validation is not None:
            validation = self._reader.validation(validation, batch_size)
        with self._fitting:
            run = Fit(
                trainer=self,
                engine=self._engine,
                update=self._update,
                state=self._run,
                data=data,
                epochs=epochs,
                shuffle=isinstance(data, ArrayBatches) if shuffle is None else shuffle,
                validation=validation,
                metrics=as_metrics(metrics),
                checkpoint=checkpoint,
                checkpoint_every=checkpoint_every,
                callbacks=list(callbacks) if isinstance(callbacks, Iterable) else [callbacks],
                patience=patience,
                resume=resume,
                overwrite=overwrite,
                monitor=Monitor.of(monitor, mode, validation is not None),
                restore_best=restore_best,
                log_paths=log_paths(log),
                self_contained=self_contained,
            )
            return run.run(progress)

    @property
    def steps(self) -> int:
        """The number of optimizer steps taken."""
        return int(self._engine.scalar(STEP))

    @property
    def lr(self) -> float:
        """The learning rate of the next step. Assign a number or a schedule."""
        if self._run.schedule is None:
            return float(self._engine.scalar(LR))
        return as_hyperparameter("lr", self._run.schedule(self.steps))

    @lr.setter
    def lr(self, value: float | Schedule) -> None:
        with self._engine.lock:
            if callable(value):
                self._direct, self._run.schedule = None, value
            else:
                self.set_hyperparameters({"lr": value})

    @property
    def hyperparameters(self) -> dict[str, float]:
        """The values that can change between steps. A group's are named `<pattern>/<name>`."""
        names = (entry.name for entry in self._engine.having([Role.HYPERPARAMETER]))
        values = {name.removeprefix(HYPER): self._engine.scalar(name) for name in names}
        return values | {"lr": self.lr}

    @_together
    def set_hyperparameters(self, values: Mapping[str, float] | None = None, **more: float) -> None:
        """Change some `hyperparameters`, without compiling. Setting `lr` ends a schedule."""
        given = {**(values or {}), **more}
        for name in given:
            if HYPER + name not in self._engine.entries:
                raise InvalidValueError(
                    f"the step has no hyperparameter {name}; a term given as 0 is left out of it",
                    hint=suggestion(name, self.hyperparameters),
                )
        with self._engine.lock:
            self._engine.write({HYPER + k: as_hyperparameter(k, v) for k, v in given.items()})
            if "lr" in given:
                self._run.schedule = None

    def zero_init_params(self) -> None:
        """Zero the parameters, except the frozen ones that have values."""
        initial.zero(self._engine, initial.to_initialize(self._engine))

    def zero_init_states(self) -> None:
        """Zero the states, such as batch norm's running statistics."""
        initial.zero(self._engine, self._engine.having([Role.STATE]))

    def xavier_uniform_init_params(self) -> None:
        """Draw what `zero_init_params` zeroes uniformly within `sqrt(6 / sum(shape))` of 0."""
        with self._engine.lock:
            self._run.draws += 1
            initial.draw_xavier_uniform(self._engine, self._run.draws)

    xaiver_uniform_init_params = xavier_uniform_init_params

    @_together
    def load_params(self, params: Sequence[Any] | Mapping[str, Any] | PathLike) -> None:
        """Set parameters from a full list, a dict by name, or a file.

        The file is plain safetensors, a checkpoint or a library's state, and its states are loaded
        too. A dict or a file may hold only some of the parameters.
        """
        if isinstance(params, str | os.PathLike):
            settings = weights.load_weights_file(self._engine, params, self._run.lora_alpha)
            self._run.columns.names |= settings.columns
        else:
            weights.load_weights(self._engine, PARAMETERS, params, "parameter")

    @_together
    def load_states(self, states: Sequence[Any] | Mapping[str, Any]) -> None:
        """Set states from a full list, or some of them from a dict by name."""
        weights.load_weights(self._engine, [Role.STATE], states, "state")

    def export_params(self) -> dict[str, Array]:
        """Copies of the parameters by name, frozen ones and every name of a tied one included.

        A quantized weight comes expanded, in float32.
        """
        return weights.export_weights(self._engine, PARAMETERS)

    def export_states(self) -> dict[str, Array]:
        """Copies of the states by name."""
        return weights.export_weights(self._engine, [Role.STATE])

    def copy_to(self, model: Any) -> None:
        """Write the parameters and states into a PyTorch model, with LoRA's adapters merged.

        The model keeps its tensors, and their dtypes and ties. Unless all fit, none is written.
        """
        require_extra("torch", "PyTorch")
        from gradsmith.frontends.torch.write_back import write_back

        with self._engine.lock:
            params, states = self.export_params(), self.export_states()
        write_back(model, without_adapters(params, self._run.lora_alpha) | states)

    @_together
    def save_pretrained(self, folder: PathLike, *, merge: bool = False) -> None:
        """Write a model that transformers loads or, if it has LoRA's adapters, those for PEFT.

        With `merge`, the adapters are added into the weights, and the whole model is written.
        """
        if self._run.described is None:
            raise UnsupportedError(
                "save_pretrained is for the model classes of transformers",
                hint="use copy_to(model), and then save that model in its own way",
            )
        require_extra("transformers", "Hugging Face")
        from gradsmith.training.pretrained.saving import save

        save(self._engine, folder, self._run.described, self._run.lora_alpha, merge)

    def save(
        self, path: PathLike, *, overwrite: bool = True, self_contained: bool | None = None
    ) -> None:
        """Write all that training needs to carry on exactly. The file is replaced atomically.

        Without `overwrite`, only a file that this trainer loaded or wrote is replaced. Frozen
        weights that are mapped from files are recorded only by their hashes: `self_contained=True`
        stores them too, and False stores no frozen weight.
        """
        self._run.save(self._engine, path, overwrite, self_contained)

    @_together
    def load(self, path: PathLike, *, keep_schedule: bool = False) -> None:
        """Carry on from `save`'s file or a device's state.

        With `keep_schedule`, the trainer's own schedule, or lack of one, replaces the run's.
        """
        from gradsmith.training.files.export import read_saved

        engine, apart = self._engine, None
        try:
            checkpoint = read_saved(engine, path)
        except TrainedApartError as error:
            if self._untied is None:
                raise
            engine, apart = self._untied(), error.message
            weights.copy_frozen(self._engine, engine)  # a device's state leaves them out
            checkpoint = read_saved(engine, path)
        with self._engine.lock:
            self._direct = None  # it would bypass a schedule
            self._run.load(engine, checkpoint, path, keep_schedule)
            if apart:
                self._attach(engine, self._run)
                self._untied = None
                warnings.warn(f"{apart}; this trainer keeps them apart too", stacklevel=3)

    def export_library(
        self,
        folder: PathLike,
        target: str | Target = "native",
        name: str = "model",
        max_dims: Mapping[str, int] | None = None,
        *,
        overwrite: bool = True,
    ) -> None:
        """Write the step as a C library: an object file, its header, the state and an example."""
        from gradsmith.training.files.export import export_library

        with self._engine.lock:
            self._engine.fill(LR, self.lr)  # the library starts from the next step's rate
        export_library(self._engine.unmapped(), folder, target, name, max_dims, overwrite)

    @_together
    def profile(self, inputs: Any, targets: Any = None, *, repeat: int = 5) -> Profile:
        """Time each kernel of a step, in the median of `repeat` runs, without taking the step."""
        return reports.profile_step(self._engine, self._reader.arguments(inputs, targets), repeat)

    profile_adjoint = profile

    def summary(self, **sizes: int) -> Summary:
        """The weights, and the planned memory by kind. Dimensions not named in `sizes` are 1."""
        return reports.summarize(self._engine, sizes)

    def dump(self, folder: PathLike | None = None) -> dict[str, str]:
        """The step after each pass, its loop IR and its assembly, also as files in `folder`."""
        stages = self._engine.train.dumps()
        if folder is not None:
            reports.write_stages(folder, stages)
        return stages
