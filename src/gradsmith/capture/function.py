"""A jitted function: its variants, the choice of one for each call, and tracing when none fits."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

import torch

from gradsmith.capture.cache import TraceCache
from gradsmith.capture.history import CAUTIONS, Caution, Retrace, TraceHistory
from gradsmith.capture.quantized import Copies, QuantizedVariant
from gradsmith.capture.recording import Path
from gradsmith.capture.routine import routine_of
from gradsmith.capture.trace import StepTrace
from gradsmith.capture.variant import Variant, draw_seed, interface_of
from gradsmith.distributed.config import as_mesh
from gradsmith.distributed.mpi import is_alone
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import (
    DecisionError,
    Error,
    InvalidTypeError,
    InvalidValueError,
    SkippedUpdateError,
    UnsupportedError,
)
from gradsmith.files import PathLike, as_path
from gradsmith.frontends.dynamic import checked_dynamic
from gradsmith.ir.garbage import young_collections_only
from gradsmith.names import suggestion
from gradsmith.passes.precision import check_precision
from gradsmith.progress import working
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.platform.locks import Lock
from gradsmith.runtime.program import Program
from gradsmith.target import Target, host_target, resolve_target
from gradsmith.training.engine.reports import Profile, write_stages
from gradsmith.training.quantize.encoder import format_named
from gradsmith.training.settings import as_count

if TYPE_CHECKING:
    from gradsmith.capture.export import ExportedStep
    from gradsmith.capture.ranks import Mesh

MOST_PATHS = 16  # through the branches on tensors, for one state of Python's objects
MOST_MISSES = 10  # calls in a row that are each traced anew for the same reason
_MOST_TRACES = 24  # for one variant: each has to learn something, and two or three are usual
_KEPT_VARIANTS = 64
_PROFILED_RUNS = 5

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T", bound=StepTrace)


class _ThisThread(threading.local):
    is_tracing = False


_tracing = Lock()  # a trace replaces some global functions, so traces take turns
_current = _ThisThread()


class _Seed:
    """A call's key for random numbers, drawn when it is first used."""

    value: int | None = None

    def __call__(self) -> int:
        if self.value is None:
            self.value = draw_seed()
        return self.value


class Jitted(Generic[_P, _R]):
    """What `gs.jit` returns. Calling it calls the function's compiled step."""

    __wrapped__: Callable[_P, _R]

    def __init__(
        self,
        function: Callable[_P, _R],
        dynamic: Any,
        precision: str,
        memory_limit: int | None,
        parallel_config: Any,
        quantize: str | None,
    ) -> None:
        if not callable(function):
            raise InvalidTypeError(f"gs.jit takes a function, not {function!r:.80}")
        if isinstance(function, torch.nn.Module):
            raise InvalidTypeError(
                "gs.jit takes the function that makes a whole step, and not a model",
                hint='for a model alone, use torch.compile(model, backend="gradsmith")',
            )
        update_wrapper(self, function, updated=())
        check_precision(precision)
        if memory_limit is not None:
            memory_limit = as_count("memory_limit", memory_limit)
        self._dynamic = checked_dynamic(dynamic)
        self._options = CompileOptions(host_target(), precision, memory_limit)
        self._config = config = as_mesh(parallel_config)
        if config is not None and (config.model_parallel > 1 or config.shard):
            raise UnsupportedError(
                "gs.jit keeps the weights whole on each rank",
                hint="use only data_parallel, or split the model in a Trainer",
            )
        if config is not None and quantize is not None:
            raise UnsupportedError(
                "gs.jit cannot both quantize and run on ranks", hint="use Quantize and a Trainer"
            )
        self._quantize = quantize
        self._copies = None if quantize is None else Copies(format_named(quantize))
        self._mesh: Mesh | None = None
        if config is not None and not is_alone(config):
            from gradsmith.capture import ranks

            self._mesh = ranks.Mesh(config, self._options)
        self._last: tuple[Any, Any] | None = None  # the arguments that an export is traced on
        self._variants: list[Variant] = []
        self._history, self._memory = TraceHistory(), Memory()
        self._misses: list[str] = []
        self._obstacle: Error | None = None  # what the last trace got past by fixing more

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = self._call(self.__wrapped__, args, kwargs)
        return result

    def profile(self, *args: _P.args, **kwargs: _P.kwargs) -> Profile:
        """Time each kernel of the step for these arguments, without taking the step."""
        return self._profile(self.__wrapped__, args, kwargs)

    def dump(self, folder: PathLike | None = None) -> dict[str, str]:
        """The last step after each pass, its loops and its assembly, also as files in `folder`."""
        if not self._variants:
            raise InvalidValueError("the step is not compiled yet", hint="call it once first")
        stages = self._variants[0].program.dumps()
        if folder is not None:
            write_stages(folder, stages)
        return stages

    def export_library(
        self,
        folder: PathLike,
        target: str | Target = "native",
        name: str = "model",
        max_dims: Mapping[str, int] | None = None,
        *,
        overwrite: bool = True,
    ) -> None:
        """Write the step, as it would now run on its last arguments, as a C library."""
        from gradsmith.training.files.export import write_library

        place, machine = as_path(folder), resolve_target(target)
        contents = self._exported().files(self._options, machine, name, max_dims)
        write_library(place, name, contents, overwrite)

    def load(self, path: PathLike) -> None:
        """Give what the step changes the values in a state file that its library has saved."""
        self._exported().load(path)

    def _exported(self) -> ExportedStep:
        from gradsmith.capture.export import ExportedStep, ExportTrace

        if self._mesh is not None:
            raise UnsupportedError(
                "a step that is spread over ranks cannot be exported",
                hint="save the model, and export a step without parallel_config",
            )
        if self._last is None:
            raise InvalidValueError("the step is not compiled yet", hint="call it once first")
        args, kwargs = self._last
        arguments, seed = (self.__wrapped__, *args, *kwargs.values()), _Seed()
        with self._memory.lock, torch.random.fork_rng(devices=()):
            try:
                trace = self._trace(arguments, (len(args), *kwargs), {}, ExportTrace, seed)
            finally:
                self._history.created.clear()
            return ExportedStep(trace, seed(), self._copies)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, MethodType(self.__wrapped__, instance))

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        module = inspect.getmodule(self.__wrapped__)
        if getattr(module, name, None) is self:
            return name
        options = self._options.precision, self._options.memory_limit
        return Jitted, (self.__wrapped__, self._dynamic, *options, self._config, self._quantize)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if _current.is_tracing:
            return function(*args, **kwargs)  # part of an outer step
        self._last = args, kwargs
        if self._mesh is None:
            return self._dispatch(Variant.run, function, args, kwargs)
        with self._mesh.failing_together():
            return self._dispatch(lambda variant, *rest: variant.run(*rest), function, args, kwargs)

    def _profile(self, function: Any, args: Any, kwargs: Any) -> Profile:
        def median(variant: Variant, bound: Any, seed: _Seed) -> Profile:
            runs = [Profile(variant.profile(bound, seed)) for _ in range(_PROFILED_RUNS)]
            self._history.forget_created()
            return sorted(runs, key=lambda run: run.seconds)[_PROFILED_RUNS // 2]

        together = self._mesh.failing_together() if self._mesh else nullcontext()
        with together, torch.random.fork_rng(devices=()):
            found: Profile = self._dispatch(median, function, args, kwargs)
        return found

    def _dispatch(self, action: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """`action(variant, bound, seed)` with the variant that this call fits."""
        arguments, form = (function, *args, *kwargs.values()), (len(args), *kwargs)
        seed, variants = _Seed(), self._variants
        refuted: dict[Path, str | None] = {}
        reason = None
        with self._memory.lock:
            for variant in variants:
                if variant.form != form or (refuted and variant.is_among(refuted)):
                    continue
                if type(bound := variant.bind(arguments)) is str:
                    reason = reason or bound
                    continue
                try:
                    result = action(variant, bound, seed)
                except DecisionError as error:
                    refuted.update(variant.refuted_by(error))
                    continue
                if variant is not variants[0]:
                    variants.insert(0, variants.pop(variants.index(variant)))
                self._misses.clear()
                return result
            self._note_miss(None if refuted else reason)
            return self._with_new_variant(action, arguments, form, seed, refuted)

    @young_collections_only()
    def _with_new_variant(
        self, action: Any, arguments: Any, form: Any, seed: _Seed, refuted: dict[Path, str | None]
    ) -> Any:
        try:
            while len(refuted) < MOST_PATHS:
                variant = self._traced(arguments, form, seed, refuted)
                self._variants[:] = [variant, *self._variants[: _KEPT_VARIANTS - 1]]
                if type(bound := variant.bind(arguments)) is str:
                    raise UnsupportedError(
                        f"gs.jit cannot compile this step: {bound} changed while it was traced"
                    )
                try:
                    return action(variant, bound, seed)
                except DecisionError as error:
                    refuted.update(variant.refuted_by(error))
            raise UnsupportedError(
                f"gs.jit cannot compile this step: Python takes more than {MOST_PATHS} different "
                "values or paths from its tensors",
                where=max(lines := list(refuted.values()), key=lines.count),
                hint="keep the value in a tensor, and choose with torch.where",
            )
        except BaseException as error:
            if not isinstance(error, SkippedUpdateError):
                self._history.forget_created()
            raise
        finally:
            self._history.created.clear()

    def _note_miss(self, reason: str | None) -> None:
        misses = self._misses
        misses[:] = [] if reason is None else [*(each for each in misses if each == reason), reason]
        if len(misses) < MOST_MISSES:
            return
        obstacle = self._obstacle
        raise UnsupportedError(
            f"gs.jit would compile this step again on every call, because of changes in {reason}"
            + (f"\n{obstacle.message}" if obstacle else ""),
            where=obstacle.where if obstacle else _definition(self.__wrapped__),
            hint=obstacle.hint if obstacle else "pass it as a tensor, or keep it out of the step",
        )

    def _traced(self, arguments: Any, form: Any, seed: _Seed, refuted: Any) -> Variant:
        traced = partial(self._trace, arguments, form, refuted)
        if self._mesh is not None:
            return self._mesh.variant(traced, form, self._memory)
        if self._copies is not None:
            trace = traced(StepTrace, seed)
            return QuantizedVariant(trace, self._copies, self._options, form, self._memory)
        cache = TraceCache(arguments, (form, self._dynamic, [*refuted]), self._history)
        if (variant := self._stored(cache, arguments, form)) is not None:
            return variant
        step = routine_of(trace := traced(StepTrace, seed))
        cache.store(trace, step.routine, interface := interface_of(trace, step))
        return Variant(interface, Program(step.routine, self._options), form, self._memory)

    def _stored(self, cache: TraceCache, arguments: Any, form: Any) -> Variant | None:
        if (stored := cache.load()) is None:
            return None
        program = Program(stored.routine, self._options)
        variant, history = Variant(stored.interface, program, form, self._memory), stored.history
        if not variant.passes_guards(arguments):
            history.forget_created()
            return None
        history.created += self._history.created
        vars(self._history).update(vars(history))  # in place, since bound methods share it
        return variant

    def _trace(
        self, arguments: Any, form: Any, refuted: Any, kind: Callable[..., _T], seed: Any
    ) -> _T:
        count, *keywords = form
        own = "self" if isinstance(arguments[0], MethodType) else "the step"
        names = [own, *_argument_names(arguments[0], count), *keywords]
        for name in self._dynamic:
            if name.split("[")[0].split(".")[0] not in names:
                raise InvalidValueError(
                    f"dynamic names {name!r}, which is no argument",
                    hint=suggestion(name, names[1:]),
                )
        tried, left_open, self._obstacle = [Caution.NONE], Caution.NONE, None
        for _ in range(_MOST_TRACES):
            trace = kind(self._history, tried[-1], self._dynamic, seed, refuted)
            try:
                with _tracing, working("tracing the step"):
                    _current.is_tracing = True
                    trace.run(arguments, names, keywords)
                return trace
            except Retrace:
                continue
            except Exception as error:
                left_open |= trace.left_open()
                untried = [each & left_open for each in CAUTIONS if each & left_open not in tried]
                if not untried:
                    raise
                tried.append(untried[0])
                self._obstacle = self._obstacle or (error if isinstance(error, Error) else None)
            finally:
                _current.is_tracing = False
        raise UnsupportedError(
            "gs.jit cannot compile this step: it changes other Python objects each time it is run",
            where=_definition(self.__wrapped__),
            hint="create and reset optimizers, their state and counters outside the step",
        )


class _Method(partial[Any]):
    """A jitted method of one instance. The instances of a class share the variants that fit."""

    def __new__(cls, jitted: Jitted[Any, Any], method: MethodType) -> _Method:
        return super().__new__(cls, _call_method, jitted, method)

    def __getattr__(self, name: str) -> Any:
        """`profile` and the others, of a copy of the jitted function that is bound."""
        if name.startswith("_"):
            raise AttributeError(name)
        bound = object.__new__(Jitted)
        vars(bound).update(vars(self.args[0]), __wrapped__=self.args[1])
        return getattr(bound, name)


def _call_method(jitted: Jitted[Any, Any], method: MethodType, /, *args: Any, **kwargs: Any) -> Any:
    return jitted._call(method, args, kwargs)


def _argument_names(function: Any, count: int) -> Sequence[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}[{n}]" for n in range(count - len(names)))][:count]


def _definition(function: Any) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else None
