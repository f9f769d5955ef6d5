"""Samplers against SciPy and closed forms. Seeds are fixed, so no test here is left to chance."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as D
from torch.nn import functional as F

import gradsmith as gs
from gradsmith.errors import InvalidValueError, UnsupportedError
from tests.frontends.torch.agreement import Lambda, run

DRAWS, LEVEL = 6000, 1e-4
WEIGHTS = [0.0, 1.0, 2.0, 0.0, 5.0, 0.0]
CATEGORIES = stats.rv_discrete(values=([1, 2, 4], [1 / 8, 2 / 8, 5 / 8]))


def weights(x):
    return x[:, None] * torch.tensor(WEIGHTS)


# Each takes a vector of ones.
OPS = {
    "rand": (lambda x: torch.rand_like(x, dtype=torch.float64), stats.uniform()),
    "rand_half": (lambda x: torch.rand_like(x.bfloat16()).float() * 256, stats.randint(0, 256)),
    "uniform_": (lambda x: x.clone().uniform_(-1, 3), stats.uniform(-1, 4)),
    "randint": (lambda x: torch.randint(-3, 4, x.shape), stats.randint(-3, 4)),
    "randint_size": (lambda x: torch.randint(x.shape[0], x.shape) % 5, stats.randint(0, 5)),
    "randint_like": (lambda x: torch.randint_like(x, 5), stats.randint(0, 5)),
    "random_": (lambda x: x.long().random_() / 2.0**63, stats.uniform()),
    "random_bool": (lambda x: x.bool().random_().long(), stats.bernoulli(0.5)),
    "exponential_": (lambda x: x.clone().exponential_(4), stats.expon(0, 0.25)),
    "cauchy_": (lambda x: x.clone().cauchy_(1, 2), stats.cauchy(1, 2)),
    "geometric_": (lambda x: x.clone().geometric_(0.3), stats.geom(0.3)),
    "log_normal_": (lambda x: x.clone().log_normal_(1, 0.5), stats.lognorm(0.5, 0, np.e)),
    "normal_": (lambda x: x.double().normal_(1, 2), stats.norm(1, 2)),
    "normal_mean": (lambda x: torch.normal(x, 2.0), stats.norm(1, 2)),
    "normal_std": (lambda x: torch.normal(1.0, 2 * x), stats.norm(1, 2)),
    "normal_size": (lambda x: torch.normal(1.0, 2.0, x.shape), stats.norm(1, 2)),
    "bernoulli": (lambda x: torch.bernoulli(0.3 * x), stats.bernoulli(0.3)),
    "multinomial": (lambda x: torch.multinomial(weights(x), 1)[:, 0], CATEGORIES),
    "multinomial_many": (lambda x: weights(x)[0].multinomial(x.shape[0], True), CATEGORIES),
    "poisson": (lambda x: torch.poisson(12 * x), stats.poisson(12)),
    "binomial": (lambda x: torch.binomial(9 * x, 0.3 * x), stats.binom(9, 0.3)),
    "gumbel": (lambda x: F.gumbel_softmax(weights(x).log(), hard=True).argmax(1), CATEGORIES),
}
COMPILED_ONLY = {
    "random_from": (lambda x: x.int().random_(2, 9), stats.randint(2, 9)),
    "random_all": (lambda x: x.long().random_(-(2**63), None) / 2.0**63, stats.uniform(-1, 2)),
}
DISTRIBUTIONS = {
    "Normal": (lambda x: D.Normal(x, 2 * x).sample(), stats.norm(1, 2)),
    "Uniform": (lambda x: D.Uniform(x, 3 * x).rsample(), stats.uniform(1, 2)),
    "Bernoulli": (lambda x: D.Bernoulli(logits=0 * x).sample(), stats.bernoulli(0.5)),
    "Categorical": (lambda x: D.Categorical(weights(x)).sample(), CATEGORIES),
    "OneHot": (lambda x: D.OneHotCategorical(weights(x)).sample().argmax(1), CATEGORIES),
    "Exponential": (lambda x: D.Exponential(4 * x).rsample(), stats.expon(0, 0.25)),
    "Laplace": (lambda x: D.Laplace(x, 2 * x).rsample(), stats.laplace(1, 2)),
    "Cauchy": (lambda x: D.Cauchy(x, 2 * x).rsample(), stats.cauchy(1, 2)),
    "LogNormal": (lambda x: D.LogNormal(x, x / 2).rsample(), stats.lognorm(0.5, 0, np.e)),
    "Gumbel": (lambda x: D.Gumbel(x, 2 * x).sample(), stats.gumbel_r(1, 2)),
    "Geometric": (lambda x: D.Geometric(0.3 * x).sample(), stats.geom(0.3, -1)),
    "Gamma": (lambda x: D.Gamma(0.3 * x, 2 * x).sample(), stats.gamma(0.3, 0, 0.5)),
    "Beta": (lambda x: D.Beta(0.4 * x, 30 * x).sample(), stats.beta(0.4, 30)),
    "Dirichlet": (lambda x: D.Dirichlet(weights(x) + 1).sample()[:, 2], stats.beta(3, 11)),
    "StudentT": (lambda x: D.StudentT(3 * x).rsample(), stats.t(3)),
    "MultivariateNormal": (
        lambda x: D.MultivariateNormal(
            torch.stack([x, x], 1), scale_tril=torch.tensor([[1.0, 0], [3, 4]])
        ).rsample()[:, 1],
        stats.norm(1, 5),
    ),
}


def assert_follows(draws, law):
    draws = np.asarray(draws, np.float64)
    if hasattr(law, "pdf"):
        assert stats.kstest(draws, law.cdf).pvalue > LEVEL
        return
    values = np.unique(draws)
    assert (law.pmf(values) > 0).all()
    found = np.searchsorted(np.sort(draws), values, "right") / len(draws)
    assert stats.kstwo.sf(np.abs(found - law.cdf(values)).max(), len(draws)) > LEVEL


@pytest.fixture(scope="module")
def imported_draws():
    module = gs.from_torch(
        Lambda(lambda x: [draw(x) for draw, _ in OPS.values()]).eval(), torch.ones(4)
    )
    return dict(zip(OPS, run(module, torch.ones(DRAWS), training=True), strict=True))


@pytest.mark.parametrize("name", OPS)
def test_imported_samplers(imported_draws, name):
    assert_follows(imported_draws[name], OPS[name][1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases", [OPS | COMPILED_ONLY, DISTRIBUTIONS], ids=["ops", "distributions"]
)
def test_compiled_samplers(cases):
    functions = [draw for draw, _ in cases.values()]
    step = gs.jit(lambda x: [draw(x) for draw in functions])
    torch.manual_seed(0)
    first, second = step(torch.ones(DRAWS)), step(torch.ones(DRAWS))
    for (name, (draw, law)), one, other in zip(cases.items(), first, second, strict=True):
        assert one.dtype == draw(torch.ones(2)).dtype and not torch.equal(one, other), name
        assert_follows(torch.cat([one, other]), law)


def race_chances(rates, count):
    """The chance of each sequence of `count` draws without replacement."""
    return {
        picks: np.prod(
            [
                rates[p] / (sum(rates) - sum(rates[q] for q in picks[:n]))
                for n, p in enumerate(picks)
            ]
        )
        for picks in itertools.permutations(range(len(rates)), count)
    }


def assert_sequences(rows, chances):
    counts = [(np.asarray(rows) == picks).all(1).sum() for picks in chances]
    assert stats.chisquare(counts, np.array([*chances.values()]) * len(rows)).pvalue > LEVEL


@pytest.mark.slow
def test_draws_without_replacement():
    @gs.jit
    def step(rates):
        padded = F.pad(rates, (0, 16))
        return (
            torch.multinomial(rates, 2),
            torch.multinomial(padded, 20),
            torch.randperm(rates.shape[0]),
        )

    torch.manual_seed(0)
    rates = [1.0, 2.0, 3.0, 6.0]
    few, many, order = step(torch.tensor(rates).repeat(DRAWS, 1))
    assert_sequences(few, race_chances(rates, 2))
    assert_sequences(many[:, :4], race_chances(rates, 4))
    assert (many.sort().values == torch.arange(20)).all()
    assert torch.equal(order.sort().values, torch.arange(DRAWS))
    orders = torch.stack([step(torch.ones(4, 4))[2] for _ in range(1000)])
    assert_sequences(orders, race_chances([1] * 4, 4))


def test_gradients_pass_through_rsample_alone():
    @gs.jit
    def step(mean, scale):
        draws = D.Normal(mean, scale).rsample()
        return draws, torch.autograd.grad((draws + torch.normal(mean, scale)).sum(), (mean, scale))

    mean, scale = (torch.full((5,), value, requires_grad=True) for value in (1.0, 2.0))
    draws, gradients = step(mean, scale)
    torch.testing.assert_close(gradients, (torch.ones(5), (draws - 1) / 2))


@pytest.mark.slow
def test_gamma_draws_move_at_a_fixed_quantile():
    @gs.jit
    def step(alpha):
        draws = torch._standard_gamma(alpha)
        return draws, *torch.autograd.grad(draws.sum(), alpha)

    torch.manual_seed(0)
    alpha = np.geomspace(0.03, 1e4, 2000)
    draws, slopes = step(torch.tensor(alpha, requires_grad=True))
    quantiles = stats.gamma.cdf(draws, alpha)
    assert_follows(quantiles, stats.uniform())
    above, below = (stats.gamma.ppf(quantiles, alpha * (1 + h)) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(slopes, (above - below) / (2e-6 * alpha), rtol=1e-4)


@pytest.mark.slow
def test_counts():
    poisson = gs.jit(lambda rate: D.Poisson(rate).sample())
    binomial = gs.jit(lambda count, chance: D.Binomial(count, chance).sample())
    torch.manual_seed(0)
    ones = torch.ones(10 * DRAWS)
    for rate in (0.0, 0.3, 9.9, 10.0, 37.5, 1e6):
        assert_follows(poisson(rate * ones), stats.poisson(rate))
    for case in ((0, 0.5), (1, 0.3), (7, 1.0), (19, 0.5), (20, 0.5), (1000, 0.995), (5000, 0.7)):
        assert_follows(binomial(*(each * ones for each in case)), stats.binom(*case))


def shaped_draws(x, a, b):
    a, b = a * x, b * x
    return (
        D.Gamma(a, b).rsample(),
        D.Beta(a, b).rsample(),
        D.Dirichlet(torch.stack([a, b, b], 1)).rsample()[:, 0],
    )


# The gradients by a and b of the means a / b, a / (a + b) and a / (a + 2 * b), at 0.7 and 2.
MEAN_GRADIENTS = [[1 / 2, -0.7 / 4], [2 / 2.7**2, -0.7 / 2.7**2], [4 / 4.7**2, -1.4 / 4.7**2]]


@pytest.mark.slow
def test_gradients_reach_the_shape_of_a_distribution():
    @gs.jit
    def step(x, shape):
        means = [y.mean() for y in shaped_draws(x, *shape)]
        return torch.stack([torch.autograd.grad(y, shape, retain_graph=True)[0] for y in means])

    torch.manual_seed(0)
    found = step(torch.ones(10 * DRAWS), torch.tensor([0.7, 2.0], requires_grad=True))
    np.testing.assert_allclose(found, MEAN_GRADIENTS, rtol=0.03)


@pytest.mark.slow
def test_an_imported_model_learns_the_shape_of_a_distribution():
    model = Lambda(lambda x, w: sum(shaped_draws(x, w[0], w[1])).mean(), torch.tensor([0.7, 2.0]))
    module = gs.from_torch(model.eval(), torch.ones(4))
    trainer = gs.Trainer.create(module, None, gs.optimizer.SGD(1.0))
    trainer.update(torch.ones(10 * DRAWS), ())
    moved = [0.7, 2.0] - trainer.export_params()["w0"]
    np.testing.assert_allclose(moved, np.sum(MEAN_GRADIENTS, 0), rtol=0.03)


def test_a_bound_that_grows_from_call_to_call():
    replay = {"size": 1}
    step = gs.jit(lambda: torch.randint(0, replay["size"], (500,)))
    for replay["size"] in range(1, 15):
        assert step().unique().tolist() == list(range(replay["size"]))
    assert len(step._variants) == 2


def test_bad_arguments_fail_before_anything_changes():
    total = torch.zeros(())

    @gs.jit
    def step(rates, chance, deviation):
        total.add_(1)
        return torch.multinomial(rates, 1), torch.bernoulli(chance), torch.normal(0.0, deviation)

    good = {"multinomial": [1.0, 0], "bernoulli": [0.0, 1], "normal": [0.0, 1]}
    step(*map(torch.tensor, good.values()))
    bad = [(name, [value, 2.0]) for name in ("multinomial", "normal") for value in (-1, np.nan)]
    bad += [("multinomial", [0.0, 0]), ("multinomial", [np.inf, 1])]
    bad += [("bernoulli", [value, 1.0]) for value in (-0.1, 1.1, np.nan)]
    for name, values in bad:
        with pytest.raises(InvalidValueError, match=f"{name} needs"):
            step(*map(torch.tensor, (good | {name: values}).values()))
    assert total == 1


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x: torch.multinomial(x, 4), "no more samples than categories"),
        (lambda x: torch.poisson(x, torch.default_generator), "own generator"),
    ],
)
def test_refusals(draw, message):
    with pytest.raises(UnsupportedError, match=message):
        gs.jit(draw)(torch.ones(2, 3))
