"""Solve Gymnasium's CartPole with proximal policy optimization (Schulman et al., 2017).

pip install "gradsmith[torch,demo]" && python examples/cartpole.py [--eager]
"""

import argparse
import time
from collections import deque

import numpy as np

import gradsmith as gs

try:
    import gymnasium
    import torch
    from torch import nn
    from torch.distributions import Categorical
except ImportError as error:
    raise SystemExit(f'{error}; pip install "gradsmith[torch,demo]"') from None

CARTS, HORIZON, MOST_ROUNDS = 32, 64, 400
UPDATES, BATCH_SIZE = 32, 256  # in each round
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.9, 0.2
EPISODES = 100  # the task is solved when this many in a row reach its threshold on average


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent:
    def __init__(self) -> None:
        self.actor, self.critic = mlp(2), mlp(1)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, 1e-3)

    def act(self, states):
        with torch.no_grad():
            policy = Categorical(logits=self.actor(states))
            actions = policy.sample()
            return actions, policy.log_prob(actions), self.critic(states)[:, 0]

    def learn(self, *rollout):
        """One update, on a random batch of the rollout."""
        rows = torch.randint(rollout[0].shape[0], (BATCH_SIZE,))
        states, actions, old_log_probs, advantages, returns = (x[rows] for x in rollout)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = (Categorical(logits=self.actor(states)).log_prob(actions) - old_log_probs).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        loss = nn.functional.smooth_l1_loss(self.critic(states)[:, 0], returns) - gain.mean()
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 0.5)
        self.optimizer.step()


def rollouts(carts, act, scores):
    """Yield the experience of each round, and add the score of each episode to `scores`."""
    state, _ = carts.reset(seed=0)
    score, ended = np.zeros(CARTS), np.zeros(CARTS, bool)
    while True:
        steps = []
        for _ in range(HORIZON):
            action, log_prob, value = (x.numpy() for x in act(torch.from_numpy(state)))
            following, reward, fell, timed_out, _ = carts.step(action)
            # The step after an episode's end only resets that cart.
            steps.append((state, action, log_prob, value, reward, fell, ~ended))
            state, ended, score = following, fell | timed_out, score + reward
            scores.extend(score[ended])
            score[ended] = 0
        states, actions, log_probs, values, rewards, fell, played = map(
            np.stack, zip(*steps, strict=True)
        )

        # Generalized advantage estimation.
        advantages = np.zeros_like(values)
        advantage, next_value = 0, act(torch.from_numpy(state))[2].numpy()
        for t in reversed(range(HORIZON)):
            future = DISCOUNT * ~fell[t] * (next_value + TRACE_DECAY * advantage)
            advantage = advantages[t] = played[t] * (rewards[t] + future - values[t])
            next_value = values[t]
        columns = states, actions, log_probs, advantages, advantages + values
        yield [torch.from_numpy(x[played]) for x in columns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--eager", action="store_true", help="run without gs.jit")
    eager = parser.parse_args().eager

    torch.manual_seed(0)
    agent, carts = Agent(), gymnasium.make_vec("CartPole-v1", CARTS)
    act, learn = (step if eager else gs.jit(step) for step in (agent.act, agent.learn))
    scores = deque([0.0] * EPISODES, EPISODES)

    start = time.perf_counter()
    for number, rollout in enumerate(rollouts(carts, act, scores), 1):
        if np.mean(scores) >= carts.spec.reward_threshold:
            break
        if number == MOST_ROUNDS:
            raise SystemExit(f"not solved: the mean score is {np.mean(scores):.0f}")
        for _ in range(UPDATES):
            learn(*rollout)
    print(f"solved in {number * CARTS * HORIZON:,} steps: the mean score is {np.mean(scores):.0f}")
    print(f"time: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
