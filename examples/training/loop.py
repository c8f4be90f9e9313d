"""The training loop, with Optax. The same seed gives every plan the same start and batches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

import jaxquant as jq
from examples.training import model

_VALIDATION_WINDOWS = 256


@dataclasses.dataclass(frozen=True)
class Setting:
    width: int = 128
    depth: int = 2
    length: int = 32
    batch: int = 32
    steps: int = 600
    seed: int = 0

    def init(self) -> model.Params:
        return model.init(jax.random.key(self.seed), self.width, self.depth, self.length)

    def optimizer(self) -> optax.GradientTransformation:
        rate = optax.warmup_cosine_decay_schedule(0, 6e-3, self.steps // 10, self.steps + 1)
        return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))

    def windows(self, text: bytes, count: int, rng: np.random.Generator) -> np.ndarray:
        if len(text) <= self.length:
            raise ValueError(f"The text needs more than {self.length} bytes, but has {len(text)}.")
        starts = rng.integers(len(text) - self.length, size=(count, 1))
        return np.frombuffer(text, np.uint8)[starts + np.arange(self.length + 1)].astype(np.int32)


def keyed_loss(plan: jq.Plan) -> Callable[..., jax.Array]:
    """The model's loss under a plan, as a function of (params, batch, key)."""
    loss = jq.with_precision(plan)(model.loss)
    if "stochastic" in repr(plan):
        return lambda params, batch, key: loss(params, batch, rounding_key=key)
    return lambda params, batch, key: loss(params, batch)


def make_step(plan: jq.Plan, optimizer: optax.GradientTransformation) -> Any:
    loss = keyed_loss(plan)

    @jax.jit
    def step(params: Any, state: Any, batch: jax.Array, number: int) -> tuple[Any, Any, jax.Array]:
        value, gradient = jax.value_and_grad(loss)(params, batch, jax.random.key(number))
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def train(
    plan: jq.Plan, text: bytes, setting: Setting, progress: bool = True, float_share: float = 0
) -> tuple[model.Params, list[float]]:
    """The trained float parameters, and the training loss at each step.

    The first `float_share` of the steps are native.
    """
    optimizer, params = setting.optimizer(), setting.init()
    state, rng, losses = optimizer.init(params), np.random.default_rng(setting.seed), []
    native, rounded = (make_step(own, optimizer) for own in (jq.Plan("native"), plan))
    for number in tqdm(range(setting.steps), "training", leave=False, disable=not progress):
        batch = setting.windows(text, setting.batch, rng)
        step = native if number < float_share * setting.steps else rounded
        params, state, value = step(params, state, batch, number)
        losses.append(float(value))
    return params, losses


def validate(plan: jq.Plan, params: model.Params, text: bytes, setting: Setting) -> float:
    """The loss under `plan` on fixed windows of held-out text."""
    batch = setting.windows(text, _VALIDATION_WINDOWS, np.random.default_rng(0))
    return float(keyed_loss(plan)(params, batch, jax.random.key(0)))
