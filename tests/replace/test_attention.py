"""Attention as one kernel: which code is taken, and that taking it changes no meaning.

Its numbers are held to float64 in the differential test. Here the two products apart, as XLA's
backend computes them, are the reference.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.backends.base import Declined
from jaxquant.backends.cpu import compiler
from tests import partners

pytestmark = pytest.mark.skipif(isinstance(compiler.host_isas(), Declined), reason="no CPU kernels")

HEADS, LENGTH, WIDTH = 2, 200, 32
Q, K, V = np.random.default_rng(0).standard_normal((3, HEADS, LENGTH, WIDTH), np.float32)
CAUSAL = np.tri(LENGTH, dtype=bool)
# Scores of size up to 6 are sums of 32 terms, and their errors are the weights' relative errors.
# Those multiply values of size up to 5. Both sides of a comparison may be off by that.
CLOSE = {"rtol": 0, "atol": 2 * 5 * 2 * 6 * (32**0.5 + 8) * 2.0**-24}


def scores(q, k):
    return q @ k.mT * WIDTH**-0.5


def plain(q, k, v, mask=CAUSAL):
    return jax.nn.softmax(jnp.where(mask, scores(q, k), -jnp.inf)) @ v


def added(q, k, v, mask=CAUSAL):
    return jax.nn.softmax(scores(q, k) + jnp.where(mask, 0, -1e9)) @ v


def zeroed(q, k, v, mask=CAUSAL):
    return jax.nn.softmax(scores(q, k), where=mask) @ v


def divided_last(q, k, v):
    x = jnp.where(CAUSAL, scores(q, k), -jnp.inf)
    peak = x.max(-1, keepdims=True)
    weights = jnp.exp(x - peak)
    mixed = (weights @ v).swapaxes(0, 1)
    total = weights.sum(-1)
    return mixed / total.T[..., None], peak[..., 0] + jnp.log(total)


def with_dropout_and_alibi(q, k, v):
    distance = jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)
    x = scores(q, k) - jnp.array([0.5, 0.01])[:, None, None] * jnp.abs(distance)
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)
    return jnp.where(kept, jax.nn.softmax(x) / 0.9, 0) @ v


def with_largest_score(q, k, v):
    """The raw scores outlive a pass, beside the masked ones."""
    x = scores(q, k)
    return jax.nn.softmax(jnp.where(CAUSAL, x, -jnp.inf)) @ v, x.max(-1)


def in_bodies(q, k, v):
    def layer(q, _):
        return jax.lax.cond(
            q[0, 0, 0] > -9, jax.checkpoint(jax.jit(plain)), lambda q, *_: q, q, k, v
        ), ()

    return jax.lax.scan(layer, q, length=1)[0]


def in_chunks(q, k, v):
    """An online softmax, in which each chunk reads the maximum of the one before."""
    peak, total, mixed = -jnp.inf, 0, 0
    for keys in (slice(100), slice(100, None)):
        x = scores(q, k[:, keys])
        before, peak = peak, jnp.maximum(peak, x.max(-1, keepdims=True))
        weights, decay = jnp.exp(x - peak), jnp.exp(before - peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        mixed = mixed * decay + weights @ v[:, keys]
    return mixed / total


def decorated(fn, spec="f32", **options):
    return jq.with_precision(spec, weights=None, **options)(fn)


def notes(fn, *args, spec="f32", **options):
    return [
        s.note or "" for s in jq.contractions(fn, jq.Plan(spec, weights=None, **options), *args)
    ]


def kernels(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("custom_call @jaxquant")


def assert_as_apart(fn, *args, spec="f32"):
    assert all(note.startswith("one kernel") for note in notes(fn, *args, spec=spec))
    pair = (decorated(fn, spec, backend=backend)(*args) for backend in ("auto", "xla"))
    jax.tree.map(functools.partial(np.testing.assert_allclose, **CLOSE), *pair)


@pytest.mark.parametrize(
    "fn", [divided_last, with_dropout_and_alibi, with_largest_score, in_bodies]
)
def test_other_spellings(fn):
    assert_as_apart(fn, Q, K, V)


def test_an_attention_that_reads_the_maximum_of_another():
    assert kernels(decorated(in_chunks), Q, K, V)
    weights = np.exp(scores(Q.astype(float), K))
    exact = weights / weights.sum(-1, keepdims=True) @ V
    np.testing.assert_allclose(decorated(in_chunks)(Q, K, V), exact, **CLOSE)


def test_narrow_scores_are_rounded_as_their_maximum_is():
    # bfloat16 rounds the one large score, 2**17 + 2**8, by more than exp can take.
    q, k = np.zeros((2, *Q.shape), jnp.bfloat16)
    q[..., :2], k[:, 7, :2], v = 2**8, (2**9, 1), V.astype(jnp.bfloat16)
    result = decorated(lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v)(q, k, v)
    np.testing.assert_array_equal(result, np.broadcast_to(v[:, 7:8], v.shape))


def test_an_effect_between_the_products_is_kept():
    seen = []

    @jax.jit
    def noted(x):
        jax.debug.callback(lambda: seen.append(x.shape))
        return -x

    def fn(q, k, v):
        x = scores(q, k)
        return jnp.exp(x + noted(x.max(-1, keepdims=True))) @ v

    assert "another use" in notes(fn, Q, K, V)[1]
    jax.block_until_ready(decorated(fn)(Q, K, V))
    jax.effects_barrier()
    assert seen == [(HEADS, LENGTH, 1)]


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="no references")
def test_a_reference_is_read_before_it_is_written():
    def fn(q, k, v):
        start = jax.new_ref(jnp.int32(0))
        k = jax.jit(lambda k, start: jax.lax.dynamic_slice_in_dim(k, start[...], 100, 1))(k, start)
        start[...] = 20
        return plain(q, k, v[:, :100], True)

    np.testing.assert_allclose(decorated(fn)(Q, K, V), fn(Q, K, V), **CLOSE)


@pytest.mark.parametrize("library", ["flax.linen", "equinox"])
def test_the_frameworks(library):
    module, x = partners.partner(library), np.concatenate(Q, -1)
    if library == "equinox":
        layer = module.nn.MultiheadAttention(HEADS, x.shape[-1], key=jax.random.key(0))
        fn = functools.partial(layer, mask=CAUSAL)
    else:
        layer = module.MultiHeadDotProductAttention(HEADS)
        fn = functools.partial(layer.apply, layer.init(jax.random.key(0), x), mask=CAUSAL[None])
    assert sum(note.startswith("one kernel") for note in notes(fn, x, x, x)) == 2
    np.testing.assert_allclose(decorated(fn)(x, x, x), fn(x, x, x), **CLOSE)


@pytest.mark.parametrize(("fn", "rows"), [(plain, 200), (added, 200), (added, 1), (zeroed, 9)])
def test_rows_that_are_wholly_masked_or_not_finite(fn, rows):
    mask = CAUSAL[:rows] | (np.arange(LENGTH) < 3)
    fused, apart = (decorated(fn, backend=backend) for backend in ("cpu", "xla"))
    cases = [(Q[:, :rows], K, V, mask & (np.arange(rows) % 30 > 0)[:, None])]
    for which, position in [(0, 0), (1, 2), (1, 190), (2, 2), (2, 100)]:
        for bad in (np.nan, np.inf, -np.inf):
            arrays = [Q[:, :rows].copy(), K.copy(), V.copy()]
            arrays[which][0, position, 5] = bad
            cases.append((*arrays, mask))
    # A key so large that a finite mask does not hide it.
    cases.append((Q[:, :rows], np.where(np.arange(LENGTH)[:, None] == 190, 1e12, K), V, mask))
    for i, case in enumerate(cases):
        np.testing.assert_allclose(fused(*case), apart(*case), **CLOSE, err_msg=f"case {i}")
    # Where a value that is not finite is seen, it counts as it does natively.
    np.testing.assert_allclose(fused(*cases[11]), fn(*cases[11]), **CLOSE)


def test_logits_as_low_as_a_mask_are_not_left_out():
    def fn(q, k, v):
        return jax.nn.softmax(scores(q, k) + jnp.where(CAUSAL, -4999.0, -5001.0)) @ v

    # A logit of this size is rounded by 2**-12.
    np.testing.assert_allclose(
        decorated(fn)(Q / 64, K / 64, V), fn(Q / 64, K / 64, V), 0, 5 * 2.0**-10
    )


@pytest.mark.parametrize("spec", ["f32", "int8"])
def test_a_token_has_the_same_bits_whatever_follows_it(spec):
    later = np.arange(LENGTH)[:, None] >= 77
    changed = [np.where(later, other, x) for x, other in ((Q, 3), (K, 1e30), (V, np.nan))]
    fn = decorated(plain, spec)
    np.testing.assert_array_equal(fn(*changed)[:, :77], fn(Q, K, V)[:, :77])


def test_temporaries_are_linear_in_the_length():
    fn = decorated(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    x = jax.ShapeDtypeStruct((1, 8192, 4, 64), "float32")
    temporaries = fn.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 8192**2  # One byte for each entry of one head's mask.


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int4/32"])
def test_a_layer_of_a_stacked_cache_is_read_in_place(format):
    def step(q, cache, position):
        def layer(state, i):
            q, cache = state
            cache = [x.at[i, position].set(q[:2].astype(x.dtype)) for x in cache]
            k, v = (jnp.repeat(x[i], 3, 1).swapaxes(0, 1).astype(q.dtype) for x in cache)
            return (plain(q[:, None], k, v, jnp.arange(4096) <= position)[:, 0], cache), ()

        return jax.lax.scan(layer, (q, cache), jnp.arange(3))[0]

    x = jnp.asarray(np.resize(K, (3, 4096, 2, WIDTH)))
    cache = [x.astype(format) if "float" in format else jq.quantize(x, format, axis=-1)] * 2
    assert_as_apart(lambda *args: step(*args)[0], Q[0, :6], cache, 70)
    program = decorated(jax.jit(step, donate_argnums=1)).lower(Q[0, :6], cache, 70).compile()
    # XLA writes into a 16-bit array by way of float32. Of the others, nothing as large as one
    # layer's codes is made.
    if format != "bfloat16":
        assert not re.search(
            r"\[(\d+,)*4096,(\d+,)*(16|32)\]\S* (copy|transpose|dynamic-slice)", program.as_text()
        )


def _returned(q, k, v):
    weights = jax.nn.softmax(scores(q, k))
    return weights @ v, weights


def _with_a_sink(q, k, v):
    return jax.nn.softmax(jnp.concatenate([scores(q, k), q[..., :1]], -1))[..., :-1] @ v


def _mean_of_peaks(q, k, v):
    x = scores(q, k)
    return jnp.exp(x - jnp.broadcast_to(x.max(-1, keepdims=True), x.shape).mean(-1)[..., None]) @ v


REFUSALS = {
    "its scores are joined": (_with_a_sink, {}),
    "the same for all positions": (_mean_of_peaks, {}),
    "no scale for each position": (plain, {"spec": "int8/tensor"}),
    "its scores have another use": (_returned, {}),
    "its scores pass through sort": (lambda q, k, v: jax.nn.softmax(scores(q, k).sort()) @ v, {}),
    "along another axis": (lambda q, k, v: jax.nn.softmax(scores(q, k), 1) @ v, {}),
    "made in another body": (lambda q, k, v: jax.jit(lambda x: jnp.exp(x) @ v)(scores(q, k)), {}),
    r"\+rotate": (plain, {"spec": "int8+rotate"}),
    "no level for 0": (plain, {"spec": "s4:half"}),
    "microseconds": (lambda q, k, v: plain(q[:, :2], k[:, :9], v[:, :9], True), {}),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_the_listing_says_why_not(reason):
    fn, options = REFUSALS[reason]
    assert re.search(f"attention is not one kernel: .*({reason})", notes(fn, Q, K, V, **options)[1])


def test_like_layers_are_lowered_once():
    def layers(q, k, v):
        return plain(plain(plain(q, k, v), k, v), k, v)

    outer = jq.with_precision("f32", weights=None)(jax.jit(layers)).trace(Q, K, V).jaxpr
    bodies = [e.params["jaxpr"] for e in outer.eqns[0].params["jaxpr"].eqns if "job" in e.params]
    assert len(bodies) == 3 and len(set(map(id, bodies))) == 1


def test_a_native_site_is_left_alone():
    def fn(q, k, v):
        with jax.named_scope("scores"):
            x = scores(q, k)
        return jax.nn.softmax(x) @ v

    plan = {"scores": "native", "*": "f32"}
    assert "its first product is native" in notes(fn, Q, K, V, spec=plan)[1]
    assert kernels(decorated(fn, plan), Q, K, V) == 0 < kernels(decorated(fn), Q, K, V)


TRANSFORMATIONS = {
    "grad": lambda f: jax.grad(lambda q, k, v: f(q, k, v)[0, -1].sum(), (0, 1, 2)),
    "jvp": lambda f: lambda *x: jax.jvp(lambda v: f(*x[:2], v), x[2:], x[:1]),
    "transpose": lambda f: lambda q, k, v: jax.linear_transpose(lambda v: f(q, k, v), v)(q / 16),
    "vmap": lambda f: jax.vmap(f, (0, None, 0)),
    "decorated again": lambda f: decorated(lambda q, k, v: f(q, k, v) @ np.eye(WIDTH, dtype="f")),
    "shard_map": lambda f: jax.shard_map(
        f, mesh=jax.sharding.Mesh(jax.devices()[:2], "x"), in_specs=jax.P("x"), out_specs=jax.P("x")
    ),
    "export": lambda f: jax.export.export(jax.jit(f))(Q, K, V).call,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    args = (Q[:, None], K[:1], V[:, None]) if name == "vmap" else (Q, K, V)
    ours, native = (jax.jit(TRANSFORMATIONS[name](f)) for f in (decorated(plain), plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, **CLOSE), ours(*args), native(*args))
    assert kernels(ours, *args) == (name in ("vmap", "decorated again", "shard_map"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_masked_value_that_float16_cannot_hold_spoils_no_other_row(backend):
    v = V.copy()
    v[0, -1, 5] = 1e5
    found = jq.with_precision("f16", weights=None, backend=backend)(plain)(Q, K, v)
    assert np.argwhere(~np.isfinite(found)).tolist() == [[0, LENGTH - 1, 5]]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_operands_whose_scales_are_subnormal(backend):
    """Powers of two change no code, so they change the result only by themselves."""
    run, tiny = jq.with_precision("int8", weights=None, backend=backend)(plain), 2.0**-112
    expected = run(Q, K, V)
    np.testing.assert_allclose(run(Q, K, V * tiny) / tiny, expected, rtol=0, atol=5 / 127)
    np.testing.assert_allclose(
        run(Q * tiny / 256, K / tiny * 256, V), expected, rtol=0, atol=5 / 127
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_huge_values_whose_scales_are_rounded_up(backend):
    run = jq.with_precision("s8:scale(e8m0)", weights=None, backend=backend)(plain)
    np.testing.assert_array_equal(run(Q, K, V * 2.0**125), run(Q, K, V) * 2.0**125)
