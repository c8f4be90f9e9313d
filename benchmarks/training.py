"""Training at width 1024: a step of a transformer layer, and one dense layer beside AQT."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxquant as jq
from benchmarks.comparison import Candidate, compare, megabytes, product_error, relative_error
from benchmarks.timing import Row, installed, publish
from examples.training.loop import Setting, keyed_loss, make_step

_DENSE = ":layers/*"
_PLANS = {
    "float32": jq.Plan("native"),
    "int8 forward": jq.Plan({_DENSE: "int8"}),
    "int8 forward and backward": jq.Plan({_DENSE: "int8"}, backward="int8"),
    "the same, stochastic backward": jq.Plan({_DENSE: "int8"}, backward="int8+stochastic"),
}


def steps(width: int, rounds: int) -> list[Row]:
    """The error is that of all gradients together, which Adam's first moment holds."""
    setting = Setting(width=width, depth=1, length=64, batch=32)
    params, optimizer = setting.init(), setting.optimizer()
    batch = setting.windows(bytes(range(256)), setting.batch, np.random.default_rng(0))

    def candidate(plan: jq.Plan) -> Candidate:
        step = make_step(plan, optimizer)
        compiled = Candidate.compiled(step, params, optimizer.init(params), batch, 0)
        loss = functools.partial(keyed_loss(plan), batch=batch, key=jax.random.key(0))
        saved = jax.eval_shape(lambda params: jax.vjp(loss, params)[1], params)
        facts = {**compiled.facts, "residuals MB": megabytes(saved)}
        return dataclasses.replace(compiled, facts=facts)

    def gradient(result: Any) -> np.ndarray:
        moments = jax.tree.leaves(optax.tree_utils.tree_get(result[1], "mu"))
        return np.concatenate([np.ravel(x) for x in moments])

    candidates = {name: candidate(plan) for name, plan in _PLANS.items()}
    error = relative_error(gradient(candidates["float32"].run()))
    work = f"training step, width {width}"
    return compare(work, candidates, lambda result: error(gradient(result)), rounds)


def _aqt(x: jax.Array, w: jax.Array) -> jax.Array:
    from aqt.jax.v2 import config

    dot = config.config_v4(fwd_bits=8, dlhs_bits=8, drhs_bits=8)
    config.set_stochastic_rounding(dot, False, False, "jax.uniform")
    return dot(x, w, (((1,), (0,)), ((), ())))


def dense_layer(width: int, rounds: int) -> list[Row]:
    """A product and both its gradients. The error is the weight gradient's."""
    shapes = (2 * width, width), (width, 4 * width), (2 * width, 4 * width)
    rng = np.random.default_rng(0)
    x, w, cotangent = (jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes)

    def candidate(product: Callable[..., jax.Array]) -> Candidate:
        def all_three(x: jax.Array, w: jax.Array, cotangent: jax.Array) -> Any:
            y, pull = jax.vjp(product, x, w)
            return y, *pull(cotangent)

        return Candidate.compiled(all_three, x, w, cotangent)

    candidates = {
        "float32": candidate(functools.partial(jnp.matmul, precision="highest")),
        "int8 forward and backward": candidate(
            jq.with_precision("int8", backward="int8", weights=1)(jnp.matmul)
        ),
    }
    if installed("aqt"):
        candidates["AQT int8 forward and backward"] = candidate(_aqt)
    error, work = product_error(x.T, cotangent), f"dense layer, {2 * width}×{width}×{4 * width}"
    return compare(work, candidates, lambda results: error(results[2]), rounds)


def measure(width: int = 1024, rounds: int = 5) -> list[Row]:
    return steps(width, rounds) + dense_layer(width, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--json", help="also write the figures to this file")
    args = parser.parse_args()
    publish(measure(args.width), args.json)
