from dataclasses import replace

import numpy as np

import gradsmith as gs
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.ir import Graph
from gradsmith.ir.routine import Routine
from gradsmith.runtime import program
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.probes import dots_are_right
from gradsmith.target import host_target

DOTTING = replace(host_target(), dots_bfloat16=True)


def test_the_dot_product_of_this_machine_or_its_emulation_passes():
    assert dots_are_right(DOTTING)


def test_a_dot_product_that_fails_is_not_used(monkeypatch):
    monkeypatch.setattr(program, "dots_are_right", lambda target: False)
    x = gs.Var("x", gs.TensorType((32, 32)))
    routine = Routine(Graph((x,), gs.op.matmul(x, x)))
    compiled = program.Program(routine, CompileOptions(DOTTING, "bfloat16"))
    assert compiled(Memory(), np.ones((32, 32), "float32")).min() == 32
    assert not any(options.target.dots_bfloat16 for options in compiled._loaded)
