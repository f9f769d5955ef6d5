"""Refusing draws from Python's and NumPy's generators, of which a trace would keep one outcome.

Functions that can be replaced are, and refuse on the spot. NumPy's methods, and functions imported
by name, cannot be: they show in the state of their generator.
"""

import gc
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from traceback import walk_stack
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.frames import current_line, line_that_makes, package_of
from gradsmith.frontends.torch.unknown import Unknown

GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
_PYTHON: Any = random._inst
_NUMPY: Any = np.random.mtrand._rand
GLOBAL_GENERATORS = (_PYTHON, _NUMPY)
_UNIFORM = ("random", "rand", "random_sample", "ranf", "sample", "uniform")
_OWN_DRAWS = ("torch", "sympy", "gradsmith", "tempfile")  # which no model's result depends on


class DrawError(UnsupportedError):
    """The traced code draws a random number that may change its result."""

    def __init__(self, where: str | None) -> None:
        super().__init__(
            "a random number from Python or NumPy would be drawn once, and stay the same in every "
            "call",
            where=where,
            hint="draw with torch.rand or torch.randn and choose with torch.where, pass the draw "
            "as an input, or turn off the layer drop or augmentation",
        )


def state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(random.Random.getstate(generator))
    legacy = isinstance(generator, np.random.RandomState)
    return pickle.dumps(generator.get_state(legacy=False) if legacy else generator.state)


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, pickle.loads(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.state = pickle.loads(state)


@contextmanager
def refusing_draws(locate: bool = False, strict: bool = False) -> Iterator[None]:
    """Raise `DrawError` if the body draws, and leave the generators as they were.

    A uniform number may be drawn if it is not used, or only compared with a bound of its range, as
    for a layer drop of 0. So may anything from a generator that the body itself seeds. Where the
    error has no line, running the body again with `locate` finds it. With `strict`, nothing may be
    drawn or seeded at all, and NumPy's other generators are the caller's to refuse.
    """
    watch = _Watch(strict)
    lines: list[str] = []
    try:
        with watch.installed(), ExitStack() as tracing:
            if locate:
                lines = tracing.enter_context(line_that_makes(watch.moved))
            yield
    except Exception:
        if not watch.error and not watch.moved():  # else the draw is the likely cause
            raise
    finally:
        moved = watch.moved()
        watch.rewind()
    if watch.error or moved:
        raise watch.error or DrawError(next(iter(lines), None))


def _numpy_generators() -> list[Any]:
    kinds = {np.random.RandomState, *np.random.BitGenerator.__subclasses__()}
    objects = gc.get_objects()
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))


class _Watch:
    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.error: DrawError | None = None  # kept, since the body may catch it
        self._thread = threading.get_ident()
        generators = (*GLOBAL_GENERATORS, *(() if strict else _numpy_generators()))
        self._states = {each: state_of(each) for each in generators}
        self._seeded: set[Any] = set()

    def moved(self) -> list[Any]:
        states = self._states.items()
        return [g for g, state in states if g not in self._seeded and state_of(g) != state]

    def rewind(self) -> None:
        self._seeded.clear()
        for generator in self.moved():
            set_state(generator, self._states[generator])

    @contextmanager
    def installed(self) -> Iterator[None]:
        python = ("random", "uniform", "getrandbits", "seed")
        numpy = [n for n in np.random.mtrand.__all__ if hasattr(_NUMPY, n) and "state" not in n]
        # None stands for the method's own instance.
        owners = (
            (random, python, _PYTHON),
            (random.Random, python, None),
            (np.random, numpy, _NUMPY),
        )
        with ExitStack() as patches:
            for owner, names, generator in owners:
                for name in names:
                    watched = self._watched(getattr(owner, name), name, generator)
                    patches.enter_context(patch.object(owner, name, watched))
            # The source of SystemRandom, and of a NumPy generator that is given no seed.
            entropy = self._watched(vars(random)["_urandom"], "urandom", random.SystemRandom)
            patches.enter_context(patch.object(random, "_urandom", entropy))
            yield

    def _watched(self, function: Any, name: str, owner: Any) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            generator, given = (args[0], args[1:]) if owner is None else (owner, args)
            if not self._called_by_model():
                return function(*args, **kwargs)
            if self._strict:
                self._refuse()
            if name == "seed":
                fixed = next(iter((*given, *kwargs.values())), None) is not None
                parts = {generator, getattr(generator, "_bit_generator", generator)}
                self._seeded = self._seeded | parts if fixed else self._seeded - parts
            if name == "seed" or generator in self._seeded:
                return function(*args, **kwargs)
            bounds = (given or (0, 1)) if name == "uniform" else (0, 1, *given)
            if (
                name not in _UNIFORM
                or kwargs
                or len(bounds) != 2
                or not all(map(np.isscalar, bounds))
            ):
                self._refuse()
            low, high = sorted(bounds)
            line = current_line()

            def used(*_: Any) -> NoReturn:
                self._refuse(line)

            return low if low == high else Unknown((low + high) / 2, used, used, low, high)

        return watched

    def _called_by_model(self) -> bool:
        if threading.get_ident() != self._thread:
            return False
        for frame, _ in walk_stack(sys._getframe(2)):
            if (package := package_of(frame)) in _OWN_DRAWS:
                return False
            if package == "importlib":  # a module's setup runs once in any case
                return False
            if package != "numpy" and package not in sys.stdlib_module_names:
                return True
        return False

    def _refuse(self, line: str | None = None) -> NoReturn:
        self.error = self.error or DrawError(line or current_line())
        raise self.error
