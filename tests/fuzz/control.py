"""Random loops and branches: `python -m tests.fuzz.control --programs 1000 --seed 0`.

Each program is built twice from one recipe: with `scan`, `cond` and `while_loop`, and unrolled with
`where`. The interpreter runs the second, so no rule for loops has a say in what is expected.
"""

import argparse
import random
import sys
import traceback

import numpy as np

import gradsmith as gs
from gradsmith.driver.pipeline import LOOP_VALUES, CompileOptions
from gradsmith.ir import Graph, Tuple
from gradsmith.ir.dims import symbol, symbols_of
from gradsmith.ir.routine import Routine
from gradsmith.ops.interpreter import evaluate
from gradsmith.passes.autodiff.expand import expand_gradients
from gradsmith.runtime.threads.pool import set_num_threads
from tests.fuzz.checking import TARGETS
from tests.fuzz.guarded import Guarded, concrete

op = gs.op
TABLE_ROWS = 5


class Unrolled:
    """The three ops for fixed lengths, in plain ones."""

    @staticmethod
    def scan(body, carry, xs, length, reverse=False):
        ys = {}
        for t in range(length)[:: -1 if reverse else 1]:
            rows = [op.squeeze(op.strided_slice(x, [0], [t], [t + 1]), 0) for x in xs]
            carry, ys[t] = body(carry, rows)
        return carry, [op.stack(parts) for parts in zip(*(ys[t] for t in sorted(ys)), strict=True)]

    @staticmethod
    def cond(predicate, if_true, if_false, x):
        return op.where(predicate, if_true(x), if_false(x))

    @staticmethod
    def while_loop(condition, body, carry, max_steps):
        for _ in range(max_steps):
            goes = condition(carry)
            carry = [op.where(goes, *pair) for pair in zip(body(carry), carry, strict=True)]
        return carry


class Recipe:
    """The sizes and the parameters of a program. Each part of it draws from a seed of its own."""

    def __init__(self, seed):
        self.seed, choose = seed, random.Random(seed).choice
        self.dtype = choose(["float64", "float64", "float32"])
        self.rows, self.steps = choose([1, 2, 5, 13, 33, 100]), choose([1, 2, 3, 5, 18])
        self.rolled = self.steps == 18 and choose([False, True])  # the compiler finds the loop
        self.order = choose([0, 1, 1, 1, 2])
        self.lean = choose([False, False, False, True])
        n, d = choose([self.rows, symbol("n")]), choose([1, 3, 8, 20, 40])
        shapes = {"x": (n, d), "xs": (self.steps, n, d), "by_row": (n, self.steps, d)}
        shapes |= {"w": (d, d), "u": (2 * d, d), "b": (d,), "table": (TABLE_ROWS, d)}
        self.floats = {
            k: gs.Var(k, gs.TensorType(shape, self.dtype)) for k, shape in shapes.items()
        }
        self.ids = gs.Var("ids", gs.TensorType((self.steps, n), "int64"))
        self.params, self.width = (*self.floats.values(), self.ids), d

    def move(self, control, rng, pool, depth):
        """A new (n, d) value. It is bounded, so that no loop makes it large."""
        x, y = rng.choice(pool[-2:]), rng.choice(pool)
        w, u, b, table = (self.floats[name] for name in ("w", "u", "b", "table"))
        seeds, scale = [rng.random() for _ in range(2)], self.width**-0.5

        def block(x, which=0):
            return self.chain(control, seeds[which], [y, x], depth + 1)

        def gates():
            first, second = op.split(op.linear(x, u) * scale, 2, -1)
            return op.sigmoid(first) * op.tanh(second)

        def looked_up():
            ids = op.sum((self.floats["x"] > 0).astype("int64"), 1) + (op.sum(x * 0, 1) > 1).astype(
                "int64"
            )
            return op.take(table, ids % TABLE_ROWS, 0) * op.tanh(x)

        def convolved():
            filters = op.reshape(op.strided_slice(table, [0, 1], [0, 0], [3, 1]), (1, 1, 3))
            return op.tanh(op.squeeze(op.nn.conv1d(op.expand_dims(x, 1), filters, padding=1), 1))

        def branch():
            return control.cond(op.sum(b) > seeds[0] - 0.5, block, lambda x: block(x, 1), x)

        def repeat():
            limit = op.sum((b > 0).astype("int32")) % 3
            return control.while_loop(
                lambda c: c[0] < limit,
                lambda c: [c[0] + 1, block(c[1])],
                [gs.const(0), x],
                max_steps=2,
            )[1]

        def inner():
            return control.scan(lambda c, _: ([block(c[0])], []), [x], [], 2)[0][0]

        moves = [
            lambda: op.tanh(x @ w * scale + b),
            lambda: op.tanh(op.linear(x, w) * scale + y),
            lambda: op.sin(x @ op.tanh(w) * scale),
            lambda: op.tanh(op.concat([x, y], 1) @ u * scale),
            lambda: op.sin(x) * op.cos(y),
            lambda: (x + y) * 0.5,
            lambda: op.nn.softmax(x, -1) + op.cos(b),
            lambda: op.tanh(x - op.mean(y, 0)),
            lambda: op.tanh(op.stop_gradient(x) + y),
            lambda: y,
            gates,
            convolved,
            looked_up,
        ]
        return rng.choice(moves + [branch, repeat, inner] * (depth < 2))()

    def chain(self, control, seed, pool, depth):
        rng = random.Random(seed)
        for _ in range(rng.randint(1, 3 if depth < 2 else 1)):
            pool = [*pool, self.move(control, rng, pool, depth)]
        return pool[-1]

    def results(self, control):
        rng, v = random.Random(self.seed + 0.5), self.floats
        seeds, uses = [rng.random() for _ in range(3)], [rng.random() < 0.5 for _ in range(9)]

        def step(carry, sliced):
            (h, c, clock, total), (x, by_row, ids) = carry, sliced
            inputs = [x * op.cos(clock), by_row, op.take(v["table"], ids, 0), v["x"], c]
            pool = [each for each, used in zip(inputs, uses, strict=False) if used] + [h]
            new_c = self.chain(control, seeds[0], pool, 0)
            new_h = self.chain(control, seeds[1], [*pool, new_c], 0) if uses[5] else c
            y = self.chain(control, seeds[2], [*pool, new_h], 1)
            return [new_h, new_c, clock + 0.25, total + op.sum(y * y)], [y, op.sum(new_c)]

        zero = gs.const(0, self.dtype)
        start = [v["x"], op.zeros_like(v["x"]), zero, zero]
        xs = [v["xs"], op.permute_dims(v["by_row"], (1, 0, 2)), self.ids]
        loop = Unrolled if self.rolled else control
        carry, ys = loop.scan(step, start, xs, self.steps, rng.random() < 0.3)
        results = [carry[0], *(x for x in (*carry[1:], *ys) if rng.random() < 0.5)]
        values = results
        for _ in range(self.order):
            loss = sum(op.mean(op.sin(x)) for x in values)
            values = list(gs.grad(loss, rng.sample(list(v.values()), 4)))
            results = [*results, *values]
        return Tuple(results)


def check(seed, target):
    recipe, rng = Recipe(seed), np.random.default_rng(seed)
    looped, unrolled = recipe.results(op), recipe.results(Unrolled)
    if not recipe.rolled:
        module = gs.IRModule.from_expr(gs.Function(recipe.params, looped))
        gs.assert_structural_equal(gs.parse(module.script()), module)
    sizes = dict.fromkeys(symbols_of(recipe.ids.shape), recipe.rows)
    values = {
        x: rng.standard_normal(concrete(x.shape, sizes)).astype(x.dtype)
        for x in recipe.floats.values()
    }
    values[recipe.ids] = rng.integers(0, TABLE_ROWS, concrete(recipe.ids.shape, sizes))
    expected = evaluate(expand_gradients(unrolled), values, sizes)
    options = CompileOptions(TARGETS[target], dropped=(LOOP_VALUES,) * recipe.lean)
    run, bits = Guarded(Routine(Graph(recipe.params, looped)), options), set()
    for threads, poison in ((1, 0xFF), (2, 0x7B), (5, 0xFF)):
        set_num_threads(threads)
        try:
            results = run(values, sizes, poison, at_end=threads != 2)[0]
        finally:
            set_num_threads(None)
        for actual, desired in zip(results, expected, strict=True):
            tolerance = 1e-9 if recipe.dtype == "float64" else 2e-3
            np.testing.assert_allclose(
                actual, desired, 0, tolerance * (np.abs(desired).max() + 1e-3)
            )
        bits.add(b"".join(each.tobytes() for each in results))
    assert len(bits) == 1, "the number of threads changes the result"


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.control", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    options, faults = parser.parse_args(), 0
    for seed in range(options.seed, options.seed + options.programs):
        print(f"seed {seed}", end="\r", file=sys.stderr)
        try:
            check(seed, list(TARGETS)[seed % len(TARGETS)])
        except Exception:
            faults += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-4)}", flush=True)
    print(f"{options.programs} programs, {faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
