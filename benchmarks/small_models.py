"""Steps that are too small to fill a GPU: perceptrons of many sizes, and an actor-critic pair."""

import copy
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor, nn

from workloads import Classifier, Workload, perceptron

CLASSES = 16
SIZES = {
    f"mlp-{width}x{batch}": (width, batch)
    for width, batch in product((64, 100, 512, 1024), (32, 250, 4096))
}
"""Each is the workload `mlp` at another width and batch."""


def resized_mlp(width: int, batch: int) -> Workload:
    return Workload(
        model=lambda: Classifier(perceptron(*[width] * 5, CLASSES)),
        batch=lambda: (torch.randn(batch, width), torch.randint(CLASSES, (batch,))),
        bf16=False,
    )


def mlp_overrides(width: int, batch: int) -> list[str]:
    """What makes the same of configs/mlp.yaml."""
    layers = f"linear: {width}, relu, " * 4 + f"linear: {CLASSES}"
    return [f"data.random.x=[{width}]", f"data.batch={batch}", f"model=[{layers}]"]


PERCEPTRONS = {name: resized_mlp(*size) for name, size in SIZES.items()}
ACTOR_CRITIC = "actor-critic"


class ActorCritic:
    """The step of samples/actor_critic.py, in parts that `torch.compile` can take whole."""

    def __init__(self, device: str, compiles_model: bool, compiles_update: bool) -> None:
        self.actor = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
        self.critic = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.state = torch.randn(256, 2, device=device)
        foreach, fused = (True, None) if compiles_update else (None, True)
        self.optimizers = [
            torch.optim.Adam(
                model.parameters(), rate, capturable=device != "cpu", foreach=foreach, fused=fused
            )
            for model, rate in ((self.critic, 1e-2), (self.actor, 3e-3))
        ]
        self.losses: list[Callable[[Tensor], tuple[Tensor, Tensor]]] = [
            torch.compile(loss, disable=not compiles_model)
            for loss in (self.critic_loss, self.actor_loss)
        ]
        self.updates: list[Callable[[], None]] = [
            torch.compile(update, disable=not compiles_update)
            for update in (self.update_critic, self.update_actor)
        ]

    def critic_loss(self, state: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            mean = self.actor(state)
            action = mean + 0.5 * torch.randn_like(mean)
            miss = (action - state.sum(1, keepdim=True)).square()
        return (self.critic(torch.cat([state, action], 1)) + miss).square().mean(), miss.mean()

    def actor_loss(self, state: Tensor) -> tuple[Tensor, Tensor]:
        value = self.target(torch.cat([state, self.actor(state)], 1)).mean()
        return -value, value.detach()

    def update_critic(self) -> None:
        self.optimizers[0].step()

    def update_actor(self) -> None:
        self.optimizers[1].step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.critic.parameters(), strict=True):
                slow.lerp_(fast, 0.2)

    def step(self, state: Tensor, update_actor: bool) -> Tensor:
        reports = []
        for phase in range(2 if update_actor else 1):
            self.optimizers[phase].zero_grad()
            loss, report = self.losses[phase](state)
            torch.autograd.backward(loss)
            self.updates[phase]()
            reports.append(report)
        return reports[0]
