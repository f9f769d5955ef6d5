"""Solve a damped oscillator with a physics-informed network, and plot the solution.

The network sees no data, only the equation u'' + 2 d u' + w^2 u = 0, with u(0) = 1 and u'(0) = 0.

pip install "gradsmith[torch,plot]" && python examples/oscillator.py [PICTURE] [--eager]
"""

import argparse
import math
import time

import gradsmith as gs

try:
    import torch
    from matplotlib.figure import Figure
    from torch import nn
except ImportError as error:
    raise SystemExit(f'{error}; pip install "gradsmith[torch,plot]"') from None

DAMPING, FREQUENCY, DURATION = 0.15, 1.0, 12.0
STEPS, POINTS = 4000, 128


class Solution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )

    def forward(self, t):
        """Of a form that meets the initial conditions, whatever the weights."""
        return 1 + torch.tanh(t) ** 2 * self.net(6 * t / DURATION - 3)


def derivative(u, t):
    return torch.autograd.grad(u.sum(), t, create_graph=True)[0]


def exact(t):
    damped = math.sqrt(FREQUENCY**2 - DAMPING**2)
    wave = torch.cos(damped * t) + DAMPING / damped * torch.sin(damped * t)
    return torch.exp(-DAMPING * t) * wave


def plot(t, learned, path: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(t, exact(t), color="silver", linewidth=5, label="exact")
    axes.plot(t, learned, label="network")
    axes.set(xlabel="t", ylabel="u")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="oscillator.png", help="the file to write")
    parser.add_argument("--eager", action="store_true", help="run without gs.jit")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Solution()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def step():
        t = (DURATION * torch.rand(POINTS, 1)).requires_grad_()
        u = model(t)
        velocity = derivative(u, t)
        residual = derivative(velocity, t) + 2 * DAMPING * velocity + FREQUENCY**2 * u
        optimizer.zero_grad()
        residual.square().mean().backward()
        optimizer.step()

    if not arguments.eager:
        step = gs.jit(step)

    start = time.perf_counter()
    for _ in range(STEPS):
        step()
        scheduler.step()
    seconds = time.perf_counter() - start

    t = torch.linspace(0, DURATION, 400)[:, None]
    learned = model(t).detach()
    plot(t, learned, arguments.picture)
    print(f"largest error: {(learned - exact(t)).abs().max():.4f}, plotted in {arguments.picture}")
    print(f"time: {seconds:.1f} s")


if __name__ == "__main__":
    main()
