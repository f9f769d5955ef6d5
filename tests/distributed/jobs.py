"""What the ranks of the tests do: `python -m tests.distributed.jobs FOLDER DP MP JOB...`.

Each job also runs in a single process, with the mesh None, to give the expected values.
"""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np

import gradsmith as gs
from gradsmith.training.files.modules import load_module
from tests.distributed.data import ROWS, batch
from tests.training.models import backbone, var

COLUMNS, BY_ROWS = ("mp", None), (None, "mp")
MEGATRON = {"[qkv].weight": COLUMNS, "[qkv].bias": ("mp",), "out.weight": BY_ROWS}
MEGATRON |= {"up.weight": COLUMNS, "up.bias": ("mp",), "down.weight": BY_ROWS}
CE, OPTIMIZERS = gs.loss.CrossEntropyLoss, gs.optimizer
# Adam's eps is large where a true gradient of 0 would otherwise magnify rounding.
TRAININGS = {
    "mlp": lambda: (CE(label_smoothing=0.1), OPTIMIZERS.Adam(0.01), {"clip_norm": 0.5}),
    "cnn": lambda: (CE(), OPTIMIZERS.MomentumSGD(0.05, 0.9), {}),
    "rolled": lambda: (CE(), OPTIMIZERS.SGD(0.05), {"accumulate": 2}),
    "gpt": lambda: (CE(), OPTIMIZERS.AdamW(0.01, eps=1e-4), {}),
    "tied": lambda: (CE(), OPTIMIZERS.MomentumSGD(0.01, 0.9), {}),
    "head": lambda: (CE(label_smoothing=0.1), OPTIMIZERS.AdamW(0.01), {"memory_limit": 1 << 28}),
}


class Rank:
    def __init__(self, folder, mesh=None, rank=0):
        self.folder, self.mesh, self.rank = Path(folder), mesh, rank

    def config(self, **options):
        return self.mesh and gs.ParallelConfig(*self.mesh, **options)

    def trainer(self, name):
        loss, optimizer, options = TRAININGS[name]()
        config = self.config(shard=MEGATRON if name == "tied" else {})
        module = load_module(self.folder / f"{name}.py")
        return gs.Trainer.create(module, loss, optimizer, parallel_config=config, **options)

    def own(self, arrays, cut=4):
        """The rows before `cut` for data index 0, and the rest for 1."""
        if self.mesh is None or self.mesh[0] == 1:
            return arrays
        low, high = (0, cut) if self.rank < self.mesh[1] else (cut, ROWS)
        return [x[len(x) // ROWS * low : len(x) // ROWS * high] for x in arrays]

    def train(self, name):
        trainer, losses = self.trainer(name), []
        for step in range(10):
            x, y = batch(name, step)
            if step == 3:  # all that data index 0 has
                y[: len(y) // ROWS * 4] = -100
            losses.append(float(trainer.update(*self.own([x, y], {5: 0, 6: ROWS}.get(step, 4)))))
        state = trainer.export_params() | trainer.export_states()
        return {"losses": losses, "weights": state, "memory": trainer.summary().memory}

    def collectives(self, name):
        routine = self.trainer(name)._engine.train.routine
        text = gs.Function(routine.graph.params, (*routine.values.args, *routine.checks)).script()
        kinds = ("R.all_reduce(", "R.all_gather(", "R.reduce_scatter(")
        return [line.strip() for line in text.splitlines() if any(kind in line for kind in kinds)]

    def losses(self):
        rng, config = np.random.default_rng(0), self.config()
        x, other, t = rng.standard_normal((3, ROWS, 5)).astype("float32")
        labels, weights = rng.integers(5, size=ROWS), rng.uniform(1, 2, 5).astype("float32")
        soft, mask = np.exp(t) / np.exp(t).sum(1, keepdims=True), np.arange(ROWS) >= 4
        cases = {
            "L1Loss": [x, t],
            "MSELoss": [x, t],
            "HuberLoss": [x, t],
            "BCEWithLogitsLoss": [x, soft],
            "KLDivLoss": [x, soft],
            "SoftTargetCrossEntropy": [x, soft],
            "CategoricalCrossEntropyLoss": [x, np.eye(5, dtype="float32")[labels]],
            "CrossEntropyLoss": [x, np.where(mask, labels, -100)],
            "MaskedCrossEntropyLoss": [x, labels, mask],
            "MaskedMSELoss": [x[:, None], t[:, None], mask[:, None]],
            "MarginRankingLoss": [x, other, np.sign(t)],
        }
        values = {}
        for name, arrays in cases.items():
            loss = getattr(gs.loss, name)(parallel_config=config)
            whole = [weights] if name == "CrossEntropyLoss" else []
            values[name] = [float(loss(*self.own(arrays, cut), *whole)) for cut in (4, 0)]
        return values

    def fit(self, resumed=None):
        """Two epochs, whose last batch has one row. It carries on from the mesh `resumed`."""
        trainer, (x, y) = self.trainer("mlp"), batch("mlp", 0, rows=17)
        if resumed:
            trainer.load(self.folder / f"{resumed}.safetensors")
        name = "x".join(map(str, self.mesh or (1, 1))) + (f"-after-{resumed}" if resumed else "")
        metrics = {"first": lambda predictions, targets: np.std(predictions[:, 0] * targets)}
        history = trainer.fit(
            x, y, epochs=2, batch_size=8, validation=(x[:5], y[:5]), metrics=metrics,
            checkpoint=self.folder / f"{name}.safetensors", resume=False,
        )  # fmt: skip
        return {"history": dict(history), "weights": trainer.export_params()}

    def faults(self):
        """The last rank alone goes wrong, in one way after another."""
        trainer, (x, y) = self.trainer("mlp"), self.own(batch("mlp", 0))
        before, is_last = trainer.export_params(), self.rank == np.prod(self.mesh) - 1
        calls = {
            "label": lambda: trainer.update(x, y * 0 + 11),
            "nan": lambda: trainer.update(x * np.nan, y),
            "shape": lambda: trainer.update(x[:, 1:], y),
            "count": lambda: trainer.update([x, x], y),
            "call": lambda: trainer.predict(x),
        }
        errors = {}
        for name, call in calls.items():
            errors[name] = error_of(call if is_last else lambda: trainer.update(x, y))
        errors["shards"] = error_of(lambda: trainer.fit(x + self.rank, y))
        errors["loaders"] = error_of(lambda: trainer.evaluate([(x + self.rank, y)]))
        errors["empty"] = error_of(lambda: trainer.update(x[:0], y[:0]))
        errors["path"] = error_of(lambda: trainer.save(self.folder / "no" / "such" / "file"))
        errors["mesh"] = error_of(Rank(self.folder, (5, 1)).trainer, "mlp")
        after = trainer.export_params()
        same = all(np.array_equal(before[name], after[name]) for name in before)
        return {"errors": errors, "unchanged": same, "next": float(trainer.update(x, y))}

    def skipping(self):
        """The gradient is infinite in the last element, whose optimizer state only one rank has."""
        x, w = var("x", ("n", 1)), var("w", (8192,))
        module = backbone([x], [w], x * gs.op.sqrt(w))
        trainer = gs.Trainer.create(
            module, gs.loss.MSELoss(), OPTIMIZERS.Adam(0.25), parallel_config=self.config()
        )
        trainer.load_params([np.arange(8192) < 8191])
        error = error_of(trainer.update, np.ones((1, 1)), np.full((1, 8192), 2))
        return error, trainer.export_params()["w"][-2:].tolist()

    def masters(self):
        """A half-precision weight, whose master the ranks divide, its view and an unused one."""
        x, unused = var("x", ("n", 1)), var("unused", (8192,))
        w, view = var("w", (2, 4096), "float16"), var("view", (4096,), "float16")
        module = backbone([x], [w, view, unused], x * gs.op.sum(w + view, 0).astype("float32"))
        module = module.with_attr("views", [("view", "w", (0, 1), 4096, (4096,), (1,))])
        trainer = gs.Trainer.create(
            module, gs.loss.MSELoss("sum"), OPTIMIZERS.AdamW(1e-4), parallel_config=self.config()
        )
        trainer.load_params({"w": np.ones((2, 4096)), "unused": np.ones(8192)})
        trainer.load_params({"view": np.full(4096, 0.75)})
        for _ in range(10):
            trainer.update(np.ones((1, 1)), np.zeros((1, 4096)))
        return {name: np.unique(value).tolist() for name, value in trainer.export_params().items()}

    def own_loss(self):
        """A model's own mean over a mask, which counts one row of data index 0, and then none."""
        x, t, mask = var("x", ("n", 3)), var("t", ("n",)), var("mask", ("n",))
        w = var("w", (3,))
        errors = gs.op.sum(x * w, 1) - t
        module = backbone([x, t, mask], [w], gs.op.sum(errors * errors * mask) / gs.op.sum(mask))
        trainer = gs.Trainer.create(
            module, None, OPTIMIZERS.SGD(0.1), parallel_config=self.config()
        )
        trainer.load_params([np.ones(3)])
        losses = [float(trainer.update(self.own(arrays))) for arrays in masked_batches()]
        score = trainer.evaluate(dict(zip(("x", "t", "mask"), masked_batches()[0], strict=True)))
        return {"losses": losses, "w": trainer.export_params()["w"], "score": score["loss"]}

    def noise(self):
        """This rank's rows of two predictions that draw noise."""
        x, w = var("x", ("n", 3)), var("w", (3,))
        module = backbone([x], [w], x * w + gs.op.nn.uniform(x.shape))
        trainer = gs.Trainer.create(
            module, gs.loss.MSELoss(), OPTIMIZERS.SGD(0.1), parallel_config=self.config()
        )
        (rows,) = self.own([np.zeros((ROWS, 3), "float32")])
        return np.stack([trainer.predict(rows) for _ in range(2)])

    def vanish(self, how):
        trainer, arrays = self.trainer("mlp"), self.own(batch("mlp", 0))
        trainer.update(*arrays)
        trainer.save(self.folder / f"{how}.safetensors")
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else sys.exit(0)
        trainer.update(*arrays)


def masked_batches():
    x = np.random.default_rng(0).standard_normal((ROWS, 4)).astype("float32")
    return [[x[:, :3], x[:, 3], np.float32(np.arange(ROWS) >= first)] for first in (3, 4)]


def error_of(call, *args):
    try:
        call(*args)
    except gs.Error as error:
        return type(error).__name__, str(error)
    return None


if __name__ == "__main__":
    from mpi4py import MPI

    folder, data, model, *jobs = sys.argv[1:]
    me = Rank(folder, (int(data), int(model)), MPI.COMM_WORLD.rank)
    results = {job: getattr(me, job.split(":")[0])(*job.split(":")[1:]) for job in jobs}
    (me.folder / f"rank{me.rank}.pickle").write_bytes(pickle.dumps(results))
