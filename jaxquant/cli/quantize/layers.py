"""The two passes of `quantize` through a model: one rounds it, and one measures the result.

Each reads one layer at a time, and takes all its windows of text through that layer before the
next. So the float model is never in memory, and like layers share their compilations.
"""

import functools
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
# How many rows of the head are decoded at once. All logits would outweigh several layers.
_ROWS = 8192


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
    """Looks up each window's tokens in `table`, and decodes only those rows."""
    rows = (jax.tree.map(lambda part, w=w: np.asarray(part)[w], table) for w in windows)
    return [(jnp.asarray(dequantize(x), "float32"),) for x in rows]


def _site(name: str) -> str:
    return f"{'mlp' if name.startswith('mlp') else 'attn'}:{name}"


def _plan(output: Output, stored: bool = False) -> Plan:
    """The plan for one decoder layer. All layers have the same."""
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


@functools.partial(jax.jit, static_argnums=0)
def _summaries(config: Config, heads: list[Any], xs: list[jax.Array], rows: jax.Array) -> jax.Array:
    """Three statistics of the logits for a slice of the vocabulary, for each run and position.

    They are the logsumexp, the mean gap below the native logits (run 0) under the native softmax,
    and the next token's logit, or 0 outside the slice. `rows` has that token's index in the slice.
    """
    logits = jnp.stack([decoder.head(config, p, x) for p, x in zip(heads, xs, strict=True)])
    gap = (jax.nn.softmax(logits[0]) * (logits[0] - logits)).sum(-1)
    picked = jnp.where(rows[:, None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    return jnp.stack([jax.nn.logsumexp(logits, -1), gap, picked])


def _losses(
    config: Config, reads: list[Read], runs: list[States], windows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each run's mean KL divergence from the first, and its next-token cross-entropy."""
    own = {read: (read(NORM).astype("float32"), read(config.head)) for read in set(reads)}
    starts, parts = range(0, config.vocabulary, _ROWS), []
    with progress.bar("measuring the head", len(starts)) as done:
        for start in starts:
            rows = np.arange(start, min(start + _ROWS, config.vocabulary))[None]
            heads = {
                r: {NORM: g, config.head: _embedded(w, rows)[0][0]} for r, (g, w) in own.items()
            }
            each = [
                _summaries(config, [heads[r] for r in reads], [x for (x,) in xs], following - start)
                for following, *xs in zip(np.roll(windows, -1, 1), *runs, strict=True)
            ]
            parts.append(np.stack(each, 2, dtype=np.float64))
            done()
    sums, gaps, picked = np.stack(parts, 1)  # Each is (part, run, window, position).
    total = np.logaddexp.reduce(sums)
    kl = (np.exp(sums[:, :1] - total[0]) * gaps).sum(0) + total - total[0]
    return kl.mean((1, 2)).clip(0), (total - picked.sum(0))[..., :-1].mean((1, 2))


def scores(
    source: Source,
    output: Output,
    stored: Mapping[str, Entry],
    windows: np.ndarray,
    beside_nearest: bool,
) -> dict[str, tuple[float, float]]:
    """KL and perplexity of the float model, the `stored` one and, if asked, round-to-nearest."""
    config, plan = source.config, _plan(output)

    def read(name: str) -> Any:
        return stored[name].load()

    native, ours = (_embedded(own(EMBEDDING), windows) for own in (source.weight, read))
    nearest = list(ours) if beside_nearest else []
    with progress.bar("measuring", config.depth) as done:
        for i, window in enumerate(config.windows):
            fn, p = _layer(config, window), _layer_params(config, source.weight, i)
            if nearest:
                small = quantize_weights(fn, plan, p, *native[0])
                _advance(_layer(config, window, plan), small, nearest)
            _advance(fn, p, native)
            found = {_site(n): output.statics.get(f"model.layers.{i}.{n}") for n in p}
            own = _plan(output, stored=True).with_statics({n: x for n, x in found.items() if x})
            p = _layer_params(config, read, i)
            coded = any(isinstance(x, QArray) for x in p.values())
            _advance(_layer(config, window, own) if coded else fn, p, ours)
            done()
    runs = {"float": native, "this file": ours} | ({"to nearest": nearest} if nearest else {})
    reads: list[Read] = [source.weight, *[read] * (len(runs) - 1)]
    kl, surprise = _losses(config, reads, list(runs.values()), windows)
    return dict(zip(runs, zip(kl, np.exp(surprise.clip(max=700)), strict=True), strict=True))
