"""Training programs as people write them in PyTorch: each is a step function and its batches.

Eager PyTorch is the definition. Noise is part of the batch, so that every system can be checked
against it. A step's first result is its loss.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Program(NamedTuple):
    step: Callable[..., tuple[Tensor, ...]]
    batch: Callable[[int], tuple[Tensor, ...]]  # makes the batch of that index
    model: nn.Module  # everything that trains
    between: Callable[[], Any] = lambda: None  # runs in plain Python after each step


def dense(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after), activation()]
    return nn.Sequential(*layers[:-1])


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def adamw(model: nn.Module, lr: float = 1e-3) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, fused=True)


def tabular() -> Program:
    """A focal loss, clipping, a scheduler that moves beta1 too, and figures to log."""
    model = dense(54, 256, 256, 7, activation=nn.GELU)
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=100_000)

    def step(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        optimizer.zero_grad()
        logits = model(x)
        each = F.cross_entropy(logits, y, reduction="none")
        loss = ((1 - torch.exp(-each)) ** 2 * each).mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach(), norm, (logits.argmax(1) == y).float().mean()

    batch = lambda _: (torch.randn(128, 54), torch.randint(7, (128,)))  # noqa: E731
    return Program(step, batch, model, scheduler.step)


def sac() -> Program:
    """Soft actor-critic: two optimizers, a distribution, and target networks that trail."""
    actor, critics = dense(17, 256, 256, 12), nn.ModuleList(dense(23, 256, 256, 1) for _ in "ab")
    targets = copy.deepcopy(critics).requires_grad_(False)
    for_actor, for_critics = (
        torch.optim.Adam(net.parameters(), 3e-4, fused=True) for net in (actor, critics)
    )

    def act(state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = actor(state).chunk(2, dim=1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        raw = normal.loc + normal.scale * noise
        action = raw.tanh()
        return action, (normal.log_prob(raw) - torch.log(1 - action**2 + 1e-6)).sum(1)

    def values(nets: nn.ModuleList, state: Tensor, action: Tensor) -> list[Tensor]:
        return [net(torch.cat([state, action], 1))[:, 0] for net in nets]

    def step(
        state: Tensor, action: Tensor, reward: Tensor, following: Tensor, noise: Tensor
    ) -> tuple[Tensor, ...]:
        with torch.no_grad():
            chosen, log_p = act(following, noise[:, 0])
            goal = reward + 0.99 * (torch.min(*values(targets, following, chosen)) - 0.2 * log_p)
        errors = sum(F.mse_loss(value, goal) for value in values(critics, state, action))
        critic_loss = descend(for_critics, errors)
        chosen, log_p = act(state, noise[:, 1])
        regret = (0.2 * log_p - torch.min(*values(critics, state, chosen))).mean()
        actor_loss = descend(for_actor, regret)
        with torch.no_grad():
            for target, weight in zip(targets.parameters(), critics.parameters(), strict=True):
                target.lerp_(weight, 0.005)
        return critic_loss, actor_loss

    shapes = ((17,), (6,), (), (17,), (2, 6))
    batch = lambda _: tuple(torch.randn(256, *shape) for shape in shapes)  # noqa: E731
    return Program(
        step, batch, nn.ModuleDict({"actor": actor, "critics": critics, "targets": targets})
    )


def gan() -> Program:
    """A Wasserstein GAN with a gradient penalty, so a gradient of a gradient."""
    maker, critic = dense(32, 256, 256, 64), dense(64, 256, 256, 1, activation=nn.SiLU)
    for_maker, for_critic = (
        torch.optim.Adam(net.parameters(), 1e-4, (0.0, 0.9), fused=True) for net in (maker, critic)
    )

    def step(real: Tensor, noise: Tensor, share: Tensor) -> tuple[Tensor, ...]:
        fake = maker(noise)
        mixed = torch.lerp(real, fake.detach(), share).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        gap = critic(fake.detach()).mean() - critic(real).mean()
        critic_loss = descend(for_critic, gap + 10 * ((slope.norm(dim=1) - 1) ** 2).mean())
        return critic_loss, descend(for_maker, -critic(fake).mean())

    batch = lambda _: (torch.randn(128, 64), torch.randn(128, 32), torch.rand(128, 1))  # noqa: E731
    return Program(step, batch, nn.ModuleList([maker, critic]))


def pinn() -> Program:
    """Burgers' equation: the loss holds second derivatives by the input."""
    model = dense(2, 40, 40, 40, 40, 1, activation=nn.Tanh)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def slope(u: Tensor, points: Tensor) -> Tensor:
        return torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)[0]

    def step(points: Tensor, edge: Tensor) -> tuple[Tensor, ...]:
        points = points.detach().requires_grad_()
        u = model(points)[:, 0]
        u_t, u_x = slope(u, points).unbind(1)
        residual = u_t + u * u_x - 0.01 * slope(u_x, points)[:, 1]
        misfit = model(edge)[:, 0] + torch.sin(torch.pi * edge[:, 1])
        return (descend(optimizer, residual.square().mean() + misfit.square().mean()),)

    return Program(step, lambda _: (torch.rand(2000, 2), torch.rand(100, 2)), model)


def ode() -> Program:
    """A neural ODE through a plain Python loop of 100 Runge-Kutta steps."""
    model = dense(4, 64, 4, activation=nn.Tanh)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def step(x: Tensor, goal: Tensor) -> tuple[Tensor, ...]:
        for _ in range(100):
            a = model(x)
            b = model(x + 0.005 * a)
            c = model(x + 0.005 * b)
            x = x + 0.01 / 6 * (a + 2 * b + 2 * c + model(x + 0.01 * c))
        return (descend(optimizer, F.mse_loss(x, goal)),)

    return Program(step, lambda _: (torch.randn(64, 4), torch.randn(64, 4)), model)


def lstm() -> Program:
    """A two-layer character model; the length differs from batch to batch."""
    table, cells = nn.Embedding(96, 64), nn.LSTM(64, 128, 2, batch_first=True)
    model = nn.ModuleDict({"table": table, "cells": cells, "head": nn.Linear(128, 96)})
    optimizer = adamw(model)

    def step(ids: Tensor, following: Tensor) -> tuple[Tensor, ...]:
        logits = model["head"](cells(table(ids))[0])
        return (descend(optimizer, F.cross_entropy(logits.flatten(0, 1), following.flatten())),)

    return Program(step, lambda i: tuple(torch.randint(96, (2, 32, 200 - 7 * (i % 2)))), model)


def recommender() -> Program:
    """Bags from a million-row table with sparse gradients, under Adagrad."""
    bags, head = nn.EmbeddingBag(1_000_000, 32, mode="sum", sparse=True), dense(45, 128, 64, 1)
    model = nn.ModuleList([bags, head])
    optimizer = torch.optim.Adagrad(model.parameters(), 0.01, initial_accumulator_value=0.1)

    def step(ids: Tensor, features: Tensor, clicked: Tensor) -> tuple[Tensor, ...]:
        scores = head(torch.cat([bags(ids), features], 1))[:, 0]
        return (descend(optimizer, F.binary_cross_entropy_with_logits(scores, clicked)),)

    def batch(_: int) -> tuple[Tensor, ...]:
        return torch.randint(1_000_000, (512, 20)), torch.randn(512, 13), torch.rand(512).round()

    return Program(step, batch, model)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(before: int, after: int, stride: int = 1) -> nn.Module:
            conv = nn.Conv2d(before, after, 3, stride, 1)
            return nn.Sequential(conv, nn.GroupNorm(8, after), nn.SiLU())

        self.time, self.first = dense(1, 64, 64), nn.Sequential(block(3, 32), block(32, 32))
        self.down, self.middle = block(32, 64, 2), nn.Sequential(block(64, 64), block(64, 64))
        self.last = nn.Sequential(block(96, 32), nn.Conv2d(32, 3, 3, padding=1))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        skip = self.first(x)
        inner = self.middle(self.down(skip) + self.time(time)[..., None, None])
        return self.last(torch.cat([F.interpolate(inner, scale_factor=2), skip], 1))


def diffusion() -> Program:
    """A U-Net that learns to denoise, with a moving average of its weights."""
    model = UNet().to(memory_format=torch.channels_last)
    average, optimizer = copy.deepcopy(model).requires_grad_(False), adamw(model)

    def step(images: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, ...]:
        kept = time[..., None, None]
        noisy = kept.sqrt() * images + (1 - kept).sqrt() * noise
        loss = descend(optimizer, F.mse_loss(model(noisy, time), noise))
        torch._foreach_lerp_(list(average.parameters()), [p.data for p in model.parameters()], 0.01)
        return (loss,)

    batch = lambda _: (*torch.randn(2, 16, 3, 32, 32), torch.rand(16, 1))  # noqa: E731
    return Program(step, batch, nn.ModuleList([model, average]))


def with_own_loss(model: nn.Module, *names: str, lr: float = 1e-4) -> Callable[..., Any]:
    """The step of a Hugging Face model that is given its labels."""
    optimizer = adamw(model, lr)

    def step(*batch: Tensor) -> tuple[Tensor, ...]:
        return (descend(optimizer, model(**dict(zip(names, batch, strict=True))).loss),)

    return step


def mobilenet() -> Program:
    """MobileNetV2 at 160 pixels: depthwise convolutions and batch norm."""
    import transformers as hf

    config = hf.MobileNetV2Config(num_labels=10, classifier_dropout_prob=0.0, tf_padding=False)
    model = hf.MobileNetV2ForImageClassification(config).to(memory_format=torch.channels_last)
    batch = lambda _: (torch.randn(16, 3, 160, 160), torch.randint(10, (16,)))  # noqa: E731
    return Program(with_own_loss(model, "pixel_values", "labels", lr=1e-6), batch, model)


def bert() -> Program:
    """An encoder of MiniLM's size on padded sentences, about half of whose tokens are real."""
    import transformers as hf

    config = hf.BertConfig(
        hidden_size=384, num_hidden_layers=6, intermediate_size=1536, num_labels=4,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0,
    )  # fmt: skip
    model = hf.BertForSequenceClassification(config)

    def batch(index: int) -> tuple[Tensor, ...]:
        length = 96 - 5 * (index % 2)
        mask = (torch.arange(length) < torch.randint(8, length + 1, (16, 1))).long()
        return torch.randint(1, 30000, (16, length)) * mask, mask, torch.randint(4, (16,))

    return Program(with_own_loss(model, "input_ids", "attention_mask", "labels"), batch, model)


def text(vocabulary: int, rows: int, length: int, prompt: int = 0) -> tuple[Tensor, Tensor]:
    ids = torch.randint(vocabulary, (rows, length))
    return ids, ids.masked_fill(torch.arange(length) < prompt, -100)


def experts() -> Program:
    """A small Mixtral: each token visits two of eight experts."""
    import transformers as hf

    config = hf.MixtralConfig(
        vocab_size=2000, hidden_size=256, intermediate_size=512, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    model = hf.MixtralForCausalLM(config)
    return Program(with_own_loss(model, "input_ids", "labels"), lambda _: text(2000, 8, 128), model)


def lora() -> Program:
    """PEFT adapters on a model of SmolLM2-135M's shape; the prompt is half of each row."""
    import peft
    import transformers as hf

    config = hf.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    adapters = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(hf.LlamaForCausalLM(config), adapters)
    step = with_own_loss(model, "input_ids", "labels")
    return Program(step, lambda _: text(49152, 2, 256, prompt=128), model)


PROGRAMS: dict[str, Callable[[], Program]] = {
    each.__name__: each
    for each in (
        *(tabular, sac, gan, pinn, ode, lstm, recommender),
        *(diffusion, mobilenet, bert, experts, lora),
    )
}
