"""Check random training scripts against eager: `python -m tests.capture.fuzz --scripts 1000`.

A script is Python text, which `--show` prints. It computes in float64, where rounding cannot hide
a difference nor an adaptive optimizer magnify one.
"""

import argparse
import faulthandler
import random
import sys
import textwrap
import time
import traceback
from unittest.mock import patch

from gradsmith.capture import cache
from gradsmith.capture.python import guard_code
from tests.capture.twins import same_as_eager

# PyTorch keeps some optimizers' scalars in float32, whatever the weights are.
TOLERANCE = 1e-5

OPTIMIZERS = [
    "SGD({}, 0.05)",
    "SGD({}, 0.05, momentum=0.9, nesterov=True)",
    "SGD({}, 0.05, momentum=0.5, dampening=0.1, weight_decay=0.1, foreach=True)",
    "Adam({}, 0.01, eps=1e-4)",
    "Adam({}, 0.01, eps=1e-4, amsgrad=True, weight_decay=0.1, foreach=True)",
    "AdamW({}, 0.01, eps=1e-4, fused=True)",
    "Adamax({}, 0.01, eps=1e-4)",
    "NAdam({}, 0.01, eps=1e-4)",
    "RAdam({}, 0.01, eps=1e-4)",
    "RMSprop({}, 0.01, eps=1e-4, momentum=0.5, centered=True)",
    "Adagrad({}, 0.05, eps=1e-4, lr_decay=0.1)",
    "Adadelta({}, 0.5)",
    "ASGD({}, 0.05, t0=2)",
]
SCHEDULERS = ["StepLR({}, 2, 0.5)", "ExponentialLR({}, 0.9)", "CosineAnnealingLR({}, 9)"]
MIDDLES = [
    "Tanh()",
    "ReLU()",
    "GELU()",
    "Softplus()",
    "LayerNorm(3)",
    "BatchNorm1d(3, affine=False)",
]
LOSSES = [
    "F.cross_entropy(out, y)",
    "F.cross_entropy(out, y, label_smoothing=0.1, reduction='sum') / len(x)",
    "F.mse_loss(out, x)",
    "F.smooth_l1_loss(out, x.flip(1))",
    "F.binary_cross_entropy_with_logits(out[:, 0], (y > 0).double())",
    "(out - target(x)).square().mean()",
]
# Where a number may be kept. Each is something that can be read and assigned.
NUMBERS = ["config.weight", "table['weight']", "Defaults.weight", "weight", "weights[0]"]
TERMS = [
    "loss = loss * {}",
    "loss = loss + {} * out.square().mean()",
    "loss = loss / math.sqrt(1 + {})",
    "loss = loss * min(1.0, {} * (count + 1) / 3)",
    "if config.flag: loss = loss + {} * out.abs().mean()",
    "if loss > 1: loss = loss * {}",
    "loss = loss + {} * getattr(out, config.name)().mean()",
    # A linear layer on a small table, which is projected before it is looked up.
    "loss = loss + {} * model[0](F.embedding(y, model[2].weight)).sin().mean()",
    "loss = loss + {} * model[2](F.embedding(y // 2, model[0].weight, 0)).sin().mean()",
]
CLEARING = ["{}.zero_grad()", "{}.zero_grad()", "{}.zero_grad(set_to_none=False)"]
CLIPPING = [
    "extra = nn.utils.clip_grad_norm_(model.parameters(), 0.5)",
    "nn.utils.clip_grad_value_(model.parameters(), 0.1)",
]
AFTERWARDS = [
    "history.append(loss.item())",
    "table['total'] += loss.item() * len(x)",
    "config.last = out.detach().mean(0)",
    "target.weight.lerp_(model[0].weight.detach(), 0.25)",
    "model[2].weight.data.clamp_(-0.4, 0.4)",
    "extra = (out.argmax(1) == y).sum().item()",
    "with torch.no_grad(): extra = model(x).sum(1)",
]
# These cost no compilation, or one however often they come.
CHEAP_CHANGES = [
    "rows = {rows}",
    "{optimizer}.param_groups[-1]['lr'] *= 0.7",
    "{number} = {value}",
    "{optimizer}.load_state_dict(copy.deepcopy({optimizer}.state_dict()))",
    "model[0].weight.data = model[0].weight.data * 0.9",
    "target.load_state_dict(model[2].state_dict(), strict=False)",
    "plain(*batch(rows))",
]
COSTLY_CHANGES = [
    "model.train(not model.training)",
    "model[0].requires_grad_(not model[0].weight.requires_grad)",
    "config.flag = not config.flag",
    "config.name = 'cos'",
    "{optimizer}.param_groups[0]['weight_decay'] = {value} / 10",
    "{optimizer}.state.clear() if not isinstance({optimizer}, optim.Adagrad) else None",
    "model[1] = nn.Sigmoid()",
    "rows = 1; model.eval()",
]

TEMPLATE = """\
import argparse, copy, math
import torch
from torch import nn, optim
from torch.nn import functional as F

def batch(rows):
    return torch.randn(rows, 3).double(), torch.randint(3, (rows,))

def script(jit):
    class Defaults:
        weight = 0.5
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.{middle}, nn.Linear(3, 3, bias={bias}))
    model, target = model.double(), nn.Linear(3, 3, bias=False).double().requires_grad_(False)
    config = argparse.Namespace(weight=0.5, flag=False, name="sin", last=None)
    table, weight, weights, history = dict(weight=0.5, total=0.0), 0.5, [0.5], []
    count, rows = 0, 5
{setup}

    def plain(x, y):
        nonlocal count
        extra = None
{body}
        return loss.detach(), extra

    step = jit(plain)
    state = model, target, [{optimizers}], vars(config), table, history
{calls}
"""


def sample(rng):
    """The text of a module that defines `script(jit)`."""
    parts = rng.choice([["model"], ["model"], ["model[:2]", "model[2]"]])
    names, number = [f"optimizer{n}" for n in range(len(parts))], rng.choice(NUMBERS)
    setup, body, between = [], [], []
    for name, part in zip(names, parts, strict=True):
        groups = f"{part}.parameters()"
        if part == "model" and rng.random() < 0.3:
            groups = "[dict(params=model[:2].parameters()), dict(params=model[2].parameters())]"
        setup.append(f"{name} = optim.{rng.choice(OPTIMIZERS).format(groups)}")
    clear = [rng.choice(CLEARING).format(name) for name in names]
    update = [f"{name}.step()" for name in names]
    if rng.random() < 0.3:
        setup.append(f"scheduler = optim.lr_scheduler.{rng.choice(SCHEDULERS).format(names[0])}")
        rng.choice([update, between]).append("scheduler.step()")
    body += ["out = model(x)", f"loss = {rng.choice(LOSSES)}"]
    body += [term.format(number) for term in rng.sample(TERMS, rng.randint(0, 2))]
    body += ["loss.backward()", *rng.sample(CLIPPING, rng.random() < 0.3)]
    order = rng.choices(["clear first", "clear last", "accumulate"], [6, 3, 1])[0]
    if order == "accumulate":
        body += ["if count % 2:", *(f"    {line}" for line in (*update, *clear))]
    else:
        body = [*clear, *body, *update] if order == "clear first" else [*body, *update, *clear]
    body += [*rng.sample(AFTERWARDS, rng.randint(0, 2)), "count += 1"]
    changes = [*rng.choices(CHEAP_CHANGES, k=5), *rng.sample(COSTLY_CHANGES, rng.randint(0, 1))]
    if order != "clear first":  # else see `.grad` in docs/jit.md
        changes.append("yield [p.grad for p in model.parameters()]")
    rng.shuffle(changes)
    calls = [call := "yield step(*batch(rows)), state, count"]
    for change in changes:
        values = {"rows": rng.randint(3, 9), "value": rng.randint(1, 9) / 8}
        calls += [change.format(optimizer=rng.choice(names), number=number, **values)]
        calls += [*between, call]
    return TEMPLATE.format(
        middle=rng.choice(MIDDLES),
        bias=rng.random() < 0.3,
        setup=_block(setup, 1),
        body=_block(body, 2),
        optimizers=", ".join(names),
        calls=_block(calls, 1),
    )


def _block(lines, depth):
    return textwrap.indent("\n".join(lines), "    " * depth)


def check(seed):
    """Raise if the script of this seed differs from eager. Returns how often it was compiled."""
    module = {"__name__": "script"}
    exec(compile(sample(random.Random(seed)), f"<script {seed}>", "exec"), module)
    if seed % 2:
        return same_as_eager(module["script"], TOLERANCE)
    # As if it were large: its guards are loops, and a second run finds its traces on disk.
    with patch.object(cache, "LEAST_NODES", 0), patch.object(guard_code, "_MANY_LINES", 0):
        same_as_eager(module["script"], TOLERANCE)
        return same_as_eager(module["script"], TOLERANCE)


def main():
    parser = argparse.ArgumentParser("python -m tests.capture.fuzz", description=__doc__)
    parser.add_argument("--scripts", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first script")
    parser.add_argument("--show", action="store_true", help="print each script")
    options = parser.parse_args()
    faulthandler.enable()
    faults, variants, start = 0, 0, time.process_time()
    for done, seed in enumerate(range(options.seed, options.seed + options.scripts), 1):
        if options.show:
            print(sample(random.Random(seed)), flush=True)
        try:
            variants += check(seed)
        except Exception:
            faults += 1
            text = traceback.format_exc(limit=None if options.show else -1).strip()
            print(f"seed {seed}: {text}", flush=True)
        if done % 10 == 0 or done == options.scripts:
            seconds = (time.process_time() - start) / done
            print(
                f"{done} scripts, {faults} faults, {variants} variants, {seconds:.1f} CPU s each",
                flush=True,
            )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
