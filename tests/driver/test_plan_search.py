import re
from dataclasses import replace

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.codegen.parts import emit_parts
from gradsmith.driver import plan_search
from tests.runtime.deep_models import batch, convnet, planned_arena, trainer_of, transformer
from tests.training.models import assert_close, everything


def held(trainer):
    memory = trainer._engine.memory
    return memory.state.nbytes + memory.frozen.nbytes + memory.scratch.nbytes


def least(model, arrays, **options):
    trainer = trainer_of(model, memory_limit=1, **options)
    before = everything(trainer)
    with pytest.raises(MemoryError, match="memory_limit is 1") as caught:
        trainer.update(*arrays)
    assert isinstance(caught.value, gs.Error) and trainer._engine.memory.scratch.nbytes == 0
    assert_close(everything(trainer), before)
    return int(re.search(r"at least (\d+) bytes", str(caught.value))[1])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (transformer(2, dropout=0.2), {}),
        (convnet(5), {}),
        pytest.param(
            transformer(2), {"precision": "bfloat16", "clip_norm": 1.0}, marks=pytest.mark.slow
        ),
    ],
    ids=["transformer", "convnet", "bfloat16"],
)
def test_the_least_is_enough_and_changes_no_bit(model, options):
    arrays = batch(model, 64)
    limit = least(model, arrays, **options)
    free, lean = trainer_of(model, **options), trainer_of(model, memory_limit=limit, **options)
    for _ in range(2):
        assert lean.update(*arrays) == free.update(*arrays)
    assert_close(everything(lean), everything(free))
    assert held(lean) == limit < held(free)
    with pytest.raises(MemoryError, match=f"at least {limit} bytes when n = 64"):
        trainer_of(model, memory_limit=limit - 1, **options).update(*arrays)


@pytest.mark.slow
def test_each_size_recomputes_only_what_it_must(monkeypatch):
    model = transformer(2, dropout=0.2)
    limit = least(model, batch(model, 64))
    free, lean = trainer_of(model), trainer_of(model, memory_limit=limit)
    program, dropped = lean._engine.train, []
    for rows in (4, 50, 64, 4):
        arrays = batch(model, rows)
        assert lean.update(*arrays) == free.update(*arrays) and held(lean) <= limit
        sizes = program.sizes([array.shape for array in arrays])
        dropped.append(len(program._search.fitting(sizes, 1).dropped))
    assert 0 == dropped[3] == dropped[0] < dropped[1] < dropped[2]

    x, labels = batch(model, 50)
    with pytest.raises(IndexError, match="out of range"):
        lean.update(x, labels + 3)
    with pytest.raises(MemoryError):
        lean.update(*batch(model, 128))
    assert_close(everything(lean), everything(free))
    np.testing.assert_array_equal(lean.predict(x), free.predict(x))

    monkeypatch.delattr(plan_search, "lower")  # a second start plans nothing
    assert np.isfinite(trainer_of(model, memory_limit=limit).update(*batch(model, 4)))


@pytest.mark.slow
def test_twelve_layers_fit_in_a_third_of_their_activations():
    trainer = trainer_of(model := transformer(12))
    program, arrays = trainer._engine.train, batch(model, 256)
    room = planned_arena(trainer, arrays) // 3
    limited = replace(program.options, memory_limit=room + held(trainer))
    fitted = plan_search.PlanSearch(program.routine, limited)
    program.options = fitted.fitting(program.sizes([array.shape for array in arrays]), 1)
    assert room * 0.8 < planned_arena(trainer, arrays) <= room


def test_checkpoint_markers_shrink_the_arena():
    plain, marked = (transformer(8, marked=marked) for marked in (False, True))
    arrays = batch(plain, 256)
    assert planned_arena(trainer_of(marked), arrays) < planned_arena(trainer_of(plain), arrays) / 3


def test_dump_shows_the_code_that_ran():
    model = convnet(5)
    arrays = batch(model, 64)
    trainer = trainer_of(model, memory_limit=least(model, arrays))
    trainer.update(*arrays)
    program = trainer._engine.train
    code = emit_parts(trainer.dump()["llvm"], program.options.target)
    assert code == program._last.loaded.binary.code
