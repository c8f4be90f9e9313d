"""The two passes of `quantize` through a model: one rounds it, and one measures the result.

Each reads one layer at a time, and takes all its windows of text through that layer before the
next. So the float model is never in memory, and like layers share their compilations.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._util import progress
from jaxquant.api.trees import dequantize
from jaxquant.cli.quantize.outputs import Output, Statics
from jaxquant.formats import QArray
from jaxquant.interchange.checkpoint import Entry
from jaxquant.models import decoder
from jaxquant.models.config import EMBEDDING, NORM, Config
from jaxquant.models.source import Source
from jaxquant.plan import Plan, SiteStatic
from jaxquant.ptq.calibrate import calibrate
from jaxquant.ptq.equalize import equalizing
from jaxquant.ptq.gptq import gptq
from jaxquant.ptq.sequential import Relay
from jaxquant.ptq.weights import quantize_weights
from jaxquant.transform import with_precision

Read = Callable[[str], Any]
# Each window's hidden states, as a batch.
States = list[tuple[jax.Array]]
# Smoothing factors need fewer windows than GPTQ does.
_FEW = 4


@functools.lru_cache(8)
def _layer(config: Config, window: int | None, plan: Plan | None = None) -> Callable[..., Any]:
    fn = jax.jit(lambda p, x: decoder.layer(config, window, p, x)[0])
    return fn if plan is None else with_precision(plan)(fn)


def _advance(fn: Callable[..., Any], p: Mapping[str, Any], states: States) -> None:
    for i, (x,) in enumerate(states):
        states[i] = (jax.block_until_ready(fn(p, x)),)


def _layer_params(config: Config, read: Read, index: int) -> dict[str, Any]:
    own = {name: read(f"model.layers.{index}.{name}") for name in config.layer_shapes()}
    return jax.device_put(
        {n: x if isinstance(x, QArray) else x.astype("f4") for n, x in own.items()}
    )


def _embedded(table: Any, windows: np.ndarray) -> States:
    """Only the rows that the windows use are decoded."""
    rows = (jax.tree.map(lambda part, w=w: np.asarray(part)[w], table) for w in windows)
    return [(jnp.asarray(dequantize(x), "float32"),) for x in rows]


def _site(name: str) -> str:
    return f"{'mlp' if name.startswith('mlp') else 'attn'}:{name}"


def _plan(output: Output, stored: bool = False) -> Plan:
    """The plan of any one layer."""
    inputs, first = f",a={output.inputs}" * bool(output.inputs), "model.layers.0."
    own = {n.removeprefix(first): f for n, f in output.formats.items() if n.startswith(first)}
    return Plan({_site(n): f"w={'stored' if stored else f}{inputs}" for n, f in own.items()})


def quantized(
    source: Source, output: Output, windows: np.ndarray | None
) -> tuple[dict[str, Any], Statics]:
    """All tensors to write, and any static input scales. With no windows, it rounds to nearest."""
    config, plan, entries = source.config, _plan(output), source.tensors.entries
    params: dict[str, Any] = {}
    statics: dict[str, SiteStatic] = {}
    batches = Relay([] if windows is None else _embedded(source.weight(EMBEDDING), windows))
    equalizers, example = dict[int | None, Any](), jnp.zeros((1, config.width))
    for name in {EMBEDDING: 0, NORM: 0, config.head: 0}:
        params[name] = source.weight(name)
        if format := output.formats.get(name):
            table = jnp.asarray(params.pop(name))
            params[name] = quantize_weights(
                lambda w, x: x @ w.T, f"w={format}", table, example.astype(table.dtype)
            )
            del table
    with progress.bar("rounding layers", config.depth) as done:
        for i, window in enumerate(config.windows):
            fn, prefix = _layer(config, window), f"model.layers.{i}."
            p, own = _layer_params(config, source.weight, i), plan
            if batches and output.equalized:
                if window not in equalizers:
                    equalizers[window] = equalizing(fn, plan, p, batches[0], None, shown=False)
                p = equalizers[window](p, batches[:: -(-len(batches) // _FEW)])
                # Gains and biases are written in the type that they came in.
                for name in (name for name in p if p[name].ndim == 1):
                    p[name] = p[name].astype(entries[prefix + name].dtype).astype("float32")
            if output.static:
                own = calibrate(fn, plan, p, batches, progress=False)
                statics |= {prefix + site.partition(":")[2]: x for site, x in own.statics.items()}
            if batches:
                small = gptq(fn, own, p, batches, sequential=True, progress=False)
            else:
                small = quantize_weights(fn, plan, p, example)
            for name, x in jax.device_get(small).items():
                exact = isinstance(x, QArray)
                params[prefix + name] = x if exact else x.astype(entries[prefix + name].dtype)
            done()
    return params, statics


@jax.jit
def _losses(logits: jax.Array, native: jax.Array, tokens: jax.Array) -> jax.Array:
    """The mean KL divergence from the native predictions, and the mean surprise at each token."""
    log_q, log_p = jax.nn.log_softmax(logits), jax.nn.log_softmax(native)
    surprise = -jnp.take_along_axis(log_q[:-1], tokens[1:, None], 1).mean()
    return jnp.stack([(jnp.exp(log_p) * (log_p - log_q)).sum(-1).mean(), surprise])


def scores(
    source: Source,
    output: Output,
    stored: Mapping[str, Entry],
    windows: np.ndarray,
    beside_nearest: bool,
) -> dict[str, tuple[float, float]]:
    """The KL and perplexity of the float model, the `stored` one, and one made with no text."""
    config, plan = source.config, _plan(output)

    def read(name: str) -> Any:
        return stored[name].load()

    native, ours = (_embedded(own(EMBEDDING), windows) for own in (source.weight, read))
    nearest = list(ours) if beside_nearest else []
    with progress.bar("measuring", config.depth + len(windows)) as done:
        for i, window in enumerate(config.windows):
            fn, p = _layer(config, window), _layer_params(config, source.weight, i)
            if nearest:
                small = quantize_weights(fn, plan, p, *native[0])
                _advance(_layer(config, window, plan), small, nearest)
            _advance(fn, p, native)
            found = {_site(n): output.statics.get(f"model.layers.{i}.{n}") for n in p}
            own = _plan(output, stored=True).with_statics({n: x for n, x in found.items() if x})
            _advance(_layer(config, window, own), _layer_params(config, read, i), ours)
            done()
        head = jax.jit(lambda p, x: decoder.head(config, dequantize(p), x))
        floats, small = (
            jax.device_put({name: own(name) for name in (NORM, config.head)})
            for own in (source.weight, read)
        )
        runs = {"float": native, "this file": ours} | ({"to nearest": nearest} if nearest else {})
        totals = {name: np.zeros(2) for name in runs}
        for i, tokens in enumerate(windows):
            expected = head(floats, *native[i])
            for name, states in runs.items():
                logits = expected if states is native else head(small, *states[i])
                totals[name] += np.asarray(_losses(logits, expected, tokens)) / len(windows)
            done()
    return {name: (kl, math.exp(min(surprise, 700))) for name, (kl, surprise) in totals.items()}
