"""PyTorch's own samples of its ops, through the importer: `make test-opinfo`.

Each sample is traced as `torch.export` traces a model, converted, and run by the reference
interpreter. Its results and gradients are compared with eager PyTorch's. Each op's largest sample
is also compiled. A sample may be refused; a wrong answer or a crash fails the run.
"""

import argparse
import gc
import json
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import gradsmith as gs
from gradsmith.errors import UnsupportedError
from gradsmith.frontends.backbone import MissingOps
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.capture import sizes_may_be_one
from gradsmith.frontends.torch.failures import without_torch_logs
from gradsmith.frontends.torch.sizes import TraceSizes
from gradsmith.frontends.torch.surrogates import Surrogates
from gradsmith.frontends.torch.tensors import dtype_of, view_of
from gradsmith.frontends.torch.walk import Walk
from gradsmith.ir import Tuple, postorder
from gradsmith.ir.graph import is_call
from gradsmith.ops.branches import provided
from gradsmith.ops.composite import expand
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.mode import set_mode
from tests.ops.running import compiled, function_of, interpreted

TOLERANCE = 1e-4  # of an element, and of the largest of its tensor
ROUNDINGS = 4  # how many times PyTorch's own error against float64 ours may be
FAULTS = ("wrong", "crashed")


class WrongError(Exception):
    pass


def real(tensor):
    """A complex tensor as pairs, which is how it crosses the edge of a compiled model."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Sample:
    """One call of an op, as a function from real tensors to real tensors."""

    def __init__(self, info, sample):
        self.info, self.sample = info, sample
        self.leaves, self.structure = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs)
        )
        self.inputs = [real(x) for x in self.leaves if torch.is_tensor(x)]
        self.size = sum(x.numel() for x in self.inputs)

    def __call__(self, *inputs):
        given = iter(inputs)

        def operand(old):
            return torch.view_as_complex(next(given)) if old.is_complex() else next(given)

        leaves = pytree.tree_map_only(torch.Tensor, operand, self.leaves)
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = pytree.tree_leaves(self.info.op(first, *args, **kwargs))
        return [real(y) for y in results if torch.is_tensor(y)]

    def fresh(self):
        copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in self.inputs]
        return [
            x.requires_grad_(old.requires_grad) for x, old in zip(copies, self.inputs, strict=True)
        ]

    def eager(self, widened=False):
        """PyTorch's results, a random gradient for those that take one, and the inputs'."""
        inputs = [x.double() if widened and x.is_floating_point() else x for x in self.fresh()]
        results, draws = self(*inputs), torch.Generator().manual_seed(0)
        trained = {n: y for n, y in enumerate(results) if y.requires_grad}
        seeds = {n: torch.randn(y.shape, generator=draws).to(y.dtype) for n, y in trained.items()}
        wrt = {n: x for n, x in enumerate(inputs) if x.requires_grad and seeds}
        outputs = [results[n] for n in seeds]
        found = wrt and torch.autograd.grad(
            outputs, list(wrt.values()), list(seeds.values()), materialize_grads=True
        )
        return results, seeds, dict(zip(wrt, found, strict=True))

    def imported(self):
        """The parameters and the results of our graph."""
        params = [gs.Var("x", gs.TensorType(x.shape, dtype_of(x.dtype))) for x in self.inputs]

        def traced(*inputs):
            with Surrogates():
                return self(*inputs)

        trace = make_fx(
            traced,
            tracing_mode="fake",
            pre_dispatch=True,
            _allow_non_fake_inputs=True,
        )
        try:
            with sizes_may_be_one():
                module = trace(*self.fresh())
        except Exception as error:
            raise UnsupportedError(f"PyTorch cannot trace it: {type(error).__name__}") from None
        walk = Walk(TraceSizes(), lambda value: False, MissingOps())
        results = walk.run(module, [MutableTensor(x) for x in params])
        walk.missing.check()
        results = Tuple(
            [provided(walk.conditions[-1:], walk.sizes.counts.tied(y.read())) for y in results]
        )
        return params, list(set_mode(results, True, gs.op.random.fold_in(0, 0)).args)


def compare(name, actual, expected, where=True, rounded=None):
    """If PyTorch's `rounded` result is far from the exact one, the sample is ill conditioned."""
    expected = view_of(expected.resolve_neg().clone())
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise WrongError(f"{name} is {actual.dtype}{actual.shape}")
    agrees = actual == expected
    if expected.dtype.kind not in "biu":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
        lost = 0 if rounded is None else np.abs(view_of(rounded.clone()) - expected)
        allowed = TOLERANCE * scale + ROUNDINGS * np.max(np.nan_to_num(lost, posinf=0), initial=0)
        agrees = np.isclose(actual, expected, TOLERANCE, allowed, equal_nan=True)
    if (differs := ~agrees & where).any():
        raise WrongError(f"{name} has {actual[differs][:3]} for {expected[differs][:3]}")


def check(sample, runner):
    """The verdict on one sample, unless it raises."""
    try:
        expected, seeds, slopes = sample.eager()
    except Exception:
        return "skipped", "PyTorch does not run it"
    if not expected:
        return "skipped", "it gives no tensor"
    params, results = sample.imported()
    nodes = postorder([expand(Tuple(results))])
    is_random = any(is_call(node, gs.op.random.fold_in) for node in nodes)
    is_open = is_random or sample.info.has_nondeterministic_output
    arrays = [view_of(x) for x in sample.fresh()]
    if slopes and not is_open:
        terms = []
        for n, seed in seeds.items():
            dy = gs.op.reshape(gs.const(view_of(seed.contiguous())), results[n].shape)
            terms.append(gs.op.sum(results[n] * dy).astype("float64"))
        results += gradients(sum(terms[1:], terms[0]), [params[n] for n in slopes])
    actual = function_of(runner, params, Tuple(results))(*arrays)

    def compare_all(values, gradients):
        for n, y in enumerate(values):
            compare(f"result {n}", actual[n], y.to(expected[n].dtype), not is_open, expected[n])
        for (n, dx), found in zip(gradients.items(), actual[len(values) :], strict=False):
            dx = dx.to(slopes[n].dtype)
            compare(f"the gradient of input {n}", found, dx, dx.isfinite().numpy(), slopes[n])

    try:
        compare_all(expected, slopes)
    except WrongError as error:  # unless it is PyTorch that has lost the digits
        try:
            exact, _, exact_slopes = sample.eager(widened=True)
            compare_all(exact, exact_slopes)
        except (WrongError, RuntimeError):
            raise error from None
    return "passed", "by type alone" if is_open else ""


def verdict(sample, runner):
    try:
        return check(sample, runner)
    except WrongError as error:
        return "wrong", f"{error}, of {sample.sample.summary():.400}"
    except gs.Error as error:
        return "refused", " ".join(error.message.splitlines()[-1].split()).partition(", in the")[0]
    except Exception as error:
        return "crashed", f"{error!r:.200}, of {sample.sample.summary():.400}"


def verdicts(info, dtype, most):
    """How often each verdict was given, with its reason, on at most `most` samples of an op."""
    torch.manual_seed(0)
    trains = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs_func(info, "cpu", dtype, trains))
    chosen = np.random.default_rng(0).permutation(len(samples))[:most]
    samples = sorted((Sample(info, samples[n]) for n in chosen), key=lambda each: -each.size)
    found, is_compiled = Counter(), False
    for sample in samples:
        outcome = verdict(sample, interpreted)
        if outcome[0] == "passed" and not is_compiled:
            outcome, is_compiled = verdict(sample, compiled), True
        found[outcome] += 1
    return [[*outcome, count] for outcome, count in found.items()]


def report(results):
    totals, whole, part = Counter(), 0, 0
    for name, rows in results.items():
        kinds = {kind for kind, _, _ in rows} - {"skipped"}
        whole, part = whole + (kinds == {"passed"}), part + ("passed" in kinds)
        for kind, _, count in rows:
            totals[kind] += count
        for kind, reason, _ in [row for row in rows if row[0] in FAULTS][:2]:
            print(f"{name}: {kind}: {reason}")
    tried = sum(any(kind != "skipped" for kind, _, _ in rows) for rows in results.values())
    share = totals["passed"] / max(totals.total() - totals["skipped"], 1)
    print(f"samples: {dict(totals)}; {share:.1%} of those tried pass")
    print(f"ops: {tried} tried, {whole} pass every sample, {part - whole} pass some")
    return not any(totals[kind] for kind in FAULTS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default="", help="a regular expression for their names")
    parser.add_argument("--dtype", default="float32", help="an op that lacks it takes its first")
    parser.add_argument("--samples", type=int, help="the most to take of each op")
    parser.add_argument("--results", type=Path, default=Path("build/opinfo.json"))
    parser.add_argument(
        "--resume",
        nargs="*",
        metavar="VERDICT",
        help="keep the stored results, but for the ops that had one of these verdicts",
    )
    options = parser.parse_args()
    path, resumes = options.results, options.resume is not None
    results = json.loads(path.read_text()) if resumes and path.exists() else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    gc.freeze()  # or each collection would walk all of PyTorch
    for info in op_db:
        name, dtypes = info.full_name, info.supported_dtypes("cpu")
        is_due = name not in results or any(row[0] in options.resume for row in results[name])
        if dtypes and is_due and re.search(options.ops, name):
            usual = (getattr(torch, options.dtype), torch.float32, torch.int64, torch.complex64)
            dtype = next(each for each in (*usual, *dtypes) if each in dtypes)
            with warnings.catch_warnings(action="ignore"), without_torch_logs():
                results[name] = verdicts(info, dtype, options.samples)
            path.write_text(json.dumps(results, indent=1))
    raise SystemExit(not report(results))


if __name__ == "__main__":
    main()
