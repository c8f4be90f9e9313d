"""The differential test's attention: drawn spellings, against one definition in float64."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant.formats import Format
from tests.backends import oracle
from tests.backends.cpu import hosts
from tests.backends.drawing import pick

SPECS = "f32", "bf16", "int8", "int4", "fp8", "uint8", "int8/32", "mxfp4", "mxfp8", "nf4/64"
CACHES = "int8", "fp8", "int4/32", "uint4", "int3", "mxfp6", "nf4/16", "q8_0", "u8/32:offset"
CAP = 5.0


def _by_hand(x, axis):
    weights = jnp.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


SOFTMAXES = {
    "softmax": jax.nn.softmax,
    "by hand": _by_hand,
    "log_softmax": lambda x, axis: jnp.exp(jax.nn.log_softmax(x, axis)),
    "logsumexp": lambda x, axis: jnp.exp(x - jax.nn.logsumexp(x, axis, keepdims=True)),
}
HIDING = {
    "where": lambda x, visible: jnp.where(visible, x, -jnp.inf),
    "lowest": lambda x, visible: jnp.where(visible, x, jnp.finfo(x.dtype).min),
    "added": lambda x, visible: x + jnp.where(visible, 0, -jnp.inf).astype(x.dtype),
    "-1e4": lambda x, visible: x + (1 - visible.astype(x.dtype)) * -1e4,
}
# Queries are (batch, time, head, width), and keys and values have a head for each group.
LAYOUTS = "grouped", "repeated", "keys first", "transposed keys", "library"


@dataclasses.dataclass(frozen=True)
class Attention:
    """`sizes` are the batch, queries, keys, groups, heads in a group, and the two widths."""

    isa: str | None = None
    spec: str = "f32"
    sizes: tuple = (2, 37, 150, 2, 2, 40, 40)
    cache: str | None = None
    dtype: str = "float32"
    layout: str = "grouped"
    softmax: str = "softmax"
    hiding: str = "where"
    window: int | None = None
    extras: tuple = ()
    seed: int = 0


def draw(seed, isa=None):
    rng = np.random.default_rng(seed)
    queries = int(pick(rng, [1, 1, 2, 7, rng.integers(13, 90)]))
    widths = [int(pick(rng, [8, 32, 40, 64, 80, 128])) for _ in range(2)]
    heads = [int(n) for n in rng.integers(1, 4, 2)]
    sizes = int(rng.integers(1, 3)), queries, queries + int(rng.integers(1, 260)), *heads, *widths
    layout, cache = pick(rng, LAYOUTS), pick(rng, [None, pick(rng, CACHES)])
    if layout == "library":
        sizes = (*sizes[:-1], sizes[-2])
    spec = pick(rng, [*SPECS, "f32", "int8", "int8"])
    return Attention(
        isa,
        spec,
        sizes,
        None if layout == "transposed keys" else cache,
        pick(rng, ["float32", "bfloat16"]) if spec in SPECS[:3] and not cache else "float32",
        layout,
        pick(rng, list(SOFTMAXES)),
        pick(rng, list(HIDING)),
        pick(rng, [None, int(rng.integers(1, 100))]),
        tuple(x for x in ("bias", "cap") if rng.random() < 0.3 and layout != "library"),
        seed,
    )


def _visible(case, starts, np=jnp):
    """Of shape (batch, 1, queries, keys). Each sequence begins at a position of its own."""
    age = starts[:, None, None, None] + np.arange(case.sizes[1])[:, None] - np.arange(case.sizes[2])
    return (age >= 0) & (age < (case.window or case.sizes[2]))


def function_of(case):
    batch, t, s, groups, each, width, _ = case.sizes

    def attend(q, k, v, bias, starts):
        visible, axis = _visible(case, starts), -1
        if case.layout == "library":
            return jax.nn.dot_product_attention(q, k, v, mask=visible)
        if case.layout == "grouped":
            x = jnp.einsum("btghd,bsgd->bghts", q.reshape(batch, t, groups, each, width), k)
            x = x.reshape(batch, -1, t, s)
        elif case.layout == "transposed keys":
            x = q.swapaxes(1, 2) @ jnp.repeat(k, each, 1)
        else:
            x = jnp.einsum("bthd,bshd->bhts", q, jnp.repeat(k, each, 2))
        if case.layout == "keys first":
            x, visible, bias, axis = x.mT, visible.mT, bias.mT, -2
        x *= width**-0.5
        x = CAP * jnp.tanh(x / CAP) if "cap" in case.extras else x
        x = x + bias if "bias" in case.extras else x
        weights = SOFTMAXES[case.softmax](HIDING[case.hiding](x, visible), axis)
        if case.layout == "keys first":
            return jnp.einsum("bshd,bhst->bthd", jnp.repeat(v, each, 2), weights)
        return jnp.einsum("bhts,bshd->bthd", weights, jnp.repeat(v, each, 2))

    return attend


def arguments(case):
    batch, t, s, groups, each, width, out = case.sizes
    rng = np.random.default_rng(case.seed)
    shapes = (batch, t, groups * each, width), (batch, s, groups, width), (batch, s, groups, out)
    q, k, v, bias = (rng.standard_normal(x) for x in (*shapes, (groups * each, t, s)))
    if case.dtype == "bfloat16":  # Its bound says little of large logits, or of sums that cancel.
        q, v, bias = q / 8, abs(v), bias / 8
    # Positions differ in size, and the products meet numbers that are far from 1.
    size = 2.0 ** rng.integers(-30, 30)
    v *= size * 2.0 ** rng.integers(-3, 3, (batch, s, groups, 1))
    if not case.cache:
        q, k = q * size, k / size
    elif Format.parse(case.cache).scale.dtype == "f16":
        v /= size
    arrays = [jnp.asarray(x, case.dtype) for x in (q, k, v, bias)]
    return [*arrays, jnp.asarray(rng.integers(0, s - t + 1, batch), jnp.int32)]


def _rounded(x, format):
    """Along the last axis: its values, and the scale of each."""
    if format is None or not format.scale:
        exact = np.asarray(x if format is None else x.astype(format.element.wide), np.float64)
        return exact, np.ones_like(exact)
    found = oracle.rounded(np.asarray(x, np.float32).reshape(1, -1, x.shape[-1]), format, True)
    steps = np.broadcast_to(1.0 if format.offset else found.steps, found.values.shape)
    return found.values.reshape(x.shape), steps.reshape(x.shape)


def _near(weights, format, slack):
    """The rounded weights, and how far they can move if each was first off by `slack` of itself."""
    nominal = _rounded(weights, format)[0]
    size = (format.scale and format.scale.block[-1]) or weights.shape[-1]
    peaks = np.maximum.reduceat(weights, np.arange(0, weights.shape[-1], size), -1)
    peaks = np.repeat(peaks, size, -1)[..., : weights.shape[-1]]
    below = np.where(weights == peaks, weights, weights * (1 - 2 * slack))
    above = np.minimum(weights * (1 + 2 * slack), peaks)
    tries = [x * (1 + sign * slack) for x in (below, above) for sign in (-1, 1)]
    return nominal, np.max([np.abs(_rounded(x, format)[0] - nominal) for x in tries], 0)


def expected(case, q, k, v, bias, starts):
    """The result as (batch, time, head, width), and its bound."""
    _, _, s, _, each, width, _ = case.sizes
    format, unit = Format.parse(case.spec), 2.0**-24
    narrow = 2.0**-8 * (case.dtype == "bfloat16")
    stored = Format.parse(case.cache) if case.cache else format
    q, (k, _), (v, scales) = _rounded(q, format)[0], _rounded(k, stored), _rounded(v, stored)
    k, v, scales = (np.repeat(x, each, 2).swapaxes(1, 2) for x in (k, v, scales))
    x, size = (a.swapaxes(1, 2) @ b.mT * width**-0.5 for a, b in ((q, k), (abs(q), abs(k))))
    error = (np.sqrt(width) + 8) * unit * size + 6 * (unit + narrow) * abs(x)
    x = CAP * np.tanh(x / CAP) if "cap" in case.extras else x
    x = x + np.asarray(bias, np.float64) if "bias" in case.extras else x
    visible = _visible(case, np.asarray(starts), np)
    # A logit's error is a weight's relative error. It is rounded again as the peak is taken off.
    error += 4 * (unit + narrow) * (abs(x) + np.log(s) * ("log" in case.softmax))
    slack = np.expm1(2 * np.where(visible, error, 0).max(-1, keepdims=True))
    slack += (np.sqrt(s) + 16) * unit + 4 * narrow
    weights = np.exp(np.where(visible, x, -np.inf) - x.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    result, bound = np.zeros((2, *weights.shape[:-1], v.shape[-1]))
    step = (stored.scale and stored.scale.block[-1]) or v.shape[-1]
    for first in range(0, v.shape[-1], step):
        columns, scale = slice(first, first + step), scales[..., first]
        levels = v[..., columns] / np.where(scale, scale, 1)[..., None]
        own, moves = _near(weights * scale[:, :, None], format, slack)
        result[..., columns] = own @ levels
        bound[..., columns] = (moves + (slack + narrow) * own) @ abs(levels)
    return result.swapaxes(1, 2), bound.swapaxes(1, 2)


def check(case, host=None):
    """`backend="cpu"` is asked for, and the listing must say that it took all of it."""
    args, fn = arguments(case), function_of(case)
    exact, bound = expected(case, *args)
    if case.cache:
        args[1:3] = (jq.quantize(x, case.cache, axis=-1) for x in args[1:3])
    if case.layout == "transposed keys":
        args[1] = args[1].transpose(0, 2, 3, 1)
    plan = jq.Plan(case.spec, backend="cpu", weights=None)
    with hosts.running_on(case.isa, host) if case.isa else contextlib.nullcontext():
        notes = [site.note for site in jq.contractions(fn, plan, *args)]
        assert all(note.startswith("one kernel") for note in notes) and len(notes) == 2, notes
        result = np.asarray(jq.with_precision(plan)(fn)(*args), np.float64)
    errors = np.where(np.isfinite(result), abs(result - exact) / (bound + 1e-300), np.inf)
    worst = np.unravel_index(errors.argmax(), errors.shape)
    assert errors[worst] <= 1, (
        f"{worst} is {result[worst]}, and not {exact[worst]} ± {bound[worst]}"
    )
