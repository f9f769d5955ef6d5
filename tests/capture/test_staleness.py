"""Python's state, wherever it is kept, is read and written by every call."""

import argparse
import contextvars
import copy
import cProfile
import dataclasses
import functools
import io
import json
import logging
import math
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import gradsmith as gs
from tests.capture.twins import same_as_eager


def test_values_are_read_wherever_they_are_kept(monkeypatch):
    def script(jit):
        first = second = 1.0

        class Settings:
            shared = 1.0
            derived = property(lambda self: first)

            def __getitem__(self, _):
                return second

        settings, owner, module = Settings(), Settings(), types.ModuleType("options")
        options, variable = argparse.Namespace(rate=1.0), contextvars.ContextVar("rate", default=1)
        parent, owner.rate, log = weakref.ref(owner), 1.0, logging.Logger("trial")
        monkeypatch.delenv("TRIAL_RATE", raising=False)

        @jit
        def step():
            copied = copy.copy(options)
            return (
                copied.rate,
                (settings.shared, settings.derived, settings[0], parent().rate, variable.get()),
                (os.getenv("TRIAL_RATE"), getattr(module, "rate", 0), log.level),
                log.getEffectiveLevel(),
            )

        yield step()
        first = 2.0
        yield step()
        second = 3.0
        for change in [
            lambda: None,
            lambda: setattr(Settings, "shared", 4.0),
            lambda: setattr(owner, "rate", 5.0),
            lambda: setattr(module, "rate", 6.0),
            lambda: setattr(options, "rate", 7.0),
            lambda: setattr(options, "rate", 8.0),
            lambda: variable.set(9),
            lambda: monkeypatch.setenv("TRIAL_RATE", "10"),
            lambda: log.setLevel(11),
        ]:
            change()
            yield step()

    same_as_eager(script)


def test_values_are_written_wherever_they_are_kept():
    @dataclasses.dataclass(slots=True)
    class Flags:
        seen: bool = True

    def script(jit):
        last, flags, module, rows = None, Flags(), types.ModuleType("options"), []
        module.done = True

        @jit
        def step(x):
            nonlocal last
            last, flags.seen, module.done = x.sum(), True, True
            rows.append(row := {})
            row["shape"] = f"{x.shape[0]} of {x.shape}"

        for number in range(2, 6):
            step(torch.ones(number))
            yield last, flags.seen, module.done, rows
            flags.seen, module.done = number != 3, number != 4

    same_as_eager(script)


def test_a_cached_function_keeps_real_tensors():
    def script(jit):
        table = functools.cache(lambda size: torch.arange(size) * 2.0)
        step = jit(lambda x: x + table(x.shape[0]))
        for size in (3, 4, 3):
            yield step(torch.ones(size)), table(size)
            table(size).add_(1)
        table.cache_clear()
        yield step(torch.ones(3))

    same_as_eager(script)


def test_a_cached_method_is_each_instances_own():
    def script(jit):
        class Scaled:
            def __init__(self, scale):
                self.scale = scale

            @functools.cache  # noqa: B019
            def twice(self):
                return 2 * self.scale

            @jit
            def step(self):
                return self.twice()

        yield Scaled(1).step(), Scaled(2).step()

    same_as_eager(script)


def test_attributes_of_functions_and_the_text_of_what_changes(capsys):
    def script(jit):
        totals = {"calls": 0}

        def count():
            count.calls = getattr(count, "calls", 0) + 1

        @jit
        def step():
            print(totals, json.dumps({"calls": f"{totals['calls']:3d}"}))
            totals["calls"] += 1
            count()

        for _ in range(3):
            yield step(), count.calls, capsys.readouterr().out

    same_as_eager(script)


def test_a_meter_and_a_progress_bar():
    class Meter:
        total = count = 0

        def update(self, value, rows):
            self.total += rows * value
            self.count += rows
            self.mean = self.total / self.count

    def script(jit):
        meter, bar = Meter(), tqdm(file=io.StringIO())

        @jit
        def step(x):
            meter.update(x.mean().item(), x.size(0))
            bar.set_postfix(mean=f"{meter.mean:.2f}")
            bar.update(len(x))
            return float(np.exp(meter.mean))

        for rows in range(2, 15):
            yield step(torch.randn(rows)), vars(meter), bar.n, bar.postfix

    assert same_as_eager(script) == 2


@pytest.mark.parametrize(
    ("function", "last"),
    [
        (lambda n: 1 / n, 0.0),
        (lambda n: 7 % n, 0),
        (lambda n: math.log(n), 0.0),
        (lambda n: math.exp(n), 1000.0),
        (lambda n: n**0.5, -4.0),
        (lambda n: 3**n, 50),
        (lambda n: n * n, 1 << 40),
        (lambda n: int(n), math.nan),
    ],
)
def test_numbers_that_change_keep_to_pythons_rules(function, last):
    def script(jit):
        step = jit(function)
        for value in (*map(type(last), (1, 2, 3)), last):
            try:
                yield step(value)
            except (ArithmeticError, ValueError) as error:
                yield repr(error)

    same_as_eager(script)


def test_another_thread_keeps_its_builtins(capsys):
    asked, answered = threading.Lock(), threading.Lock()
    asked.acquire(), answered.acquire()

    def other():
        with asked:
            print("from the other thread")
        answered.release()

    thread = threading.Thread(target=other, daemon=True)
    thread.start()
    step = gs.jit(lambda: print(asked.release(), answered.acquire(timeout=30)))
    step(), thread.join(), step()
    assert capsys.readouterr().out.count("from the other thread") == 1


def test_a_step_is_traced_under_a_profiler():
    with cProfile.Profile() as profiler:
        assert gs.jit(lambda: 1)() == 1
        assert sys.getprofile() is profiler


def test_a_hook_that_is_put_first():
    def script(jit):
        layer = torch.nn.Identity()
        layer.register_forward_hook(lambda *args: args[2] + 1)
        layer.register_forward_hook(lambda *args: args[2] * 3, prepend=True)
        yield jit(lambda: layer(2))()

    same_as_eager(script)


COUNTS = np.zeros(2, "float32")
LAYER = torch.nn.Linear(3, 3)
LAYER.register_backward_hook(print)
WEIGHT = torch.ones(3, requires_grad=True)
VIEW = memoryview(b"abc")
NORM = torch.nn.BatchNorm1d(1)
REFUSED = [
    ("writes to the array COUNTS", lambda x: COUNTS.fill(1)),
    ("writes to the array COUNTS", lambda x: torch.from_numpy(COUNTS).add_(1)),
    ("leaves a new hook on WEIGHT", lambda x: WEIGHT.register_hook(torch.neg) and None),
    ("backward hook", lambda x: LAYER(x)),
    ("default dtype", lambda x: torch.set_default_dtype(torch.float64)),
    ("gradient mode", lambda x: torch.set_grad_enabled(False) and None),
    ("cuts up", lambda x: str(x.sum().item())[:2]),
    ("between the forward", lambda x: (WEIGHT.square().sum(), WEIGHT.data.add_(x))[0].backward()),
    ("checkpointed", lambda x: checkpoint(NORM, x[:, None], use_reentrant=False)),
    ("thread", lambda x: threading.Thread(target=int).start()),
    ("memoryview VIEW", lambda x: x * VIEW[0]),
    ("generator", lambda x: torch.randn(3, generator=torch.Generator().manual_seed(0))),
]


@pytest.mark.parametrize(("words", "function"), REFUSED)
def test_what_would_go_stale_is_refused_and_undone(words, function):
    with pytest.raises(gs.Error, match=words) as raised:
        gs.jit(function)(torch.ones(3))
    assert raised.value.where == f"{__file__}:{function.__code__.co_firstlineno}"
    assert raised.value.hint and not COUNTS.any()
    assert torch.is_grad_enabled() and torch.get_default_dtype() is torch.float32
