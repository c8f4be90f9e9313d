"""Padded batches under a mask, against the same batches without their padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.ptq import toys
from tests.ptq.toys import normal

# All axes have one size, so that no shape tells which of them the mask is for.
N, LENGTH = 8, 5
PARAMS = {"table": normal(N, N), "layers": normal(2, N, N, seed=1) / 3, "out": normal(N, N, seed=2)}
PARAMS["table"][0] *= 1000
TOKENS = np.random.default_rng(0).integers(1, N, (N, LENGTH))


def attending(p, tokens):
    def layer(x, w):
        y = (x.reshape(-1, N) @ w).reshape(x.shape)
        scores = jnp.where((tokens != 0)[:, None], jnp.einsum("bqd,bkd->bqk", y, y), -jnp.inf)
        return x + jax.nn.softmax(scores) @ jax.nn.relu(y), None

    x, _ = lax.scan(layer, jnp.asarray(p["table"])[tokens], p["layers"])
    return jnp.einsum("dtb,de->bte", x.T, p["out"])


def assert_same_plan(found, expected):
    (record, arrays), (theirs, their_arrays) = found.to_dict(), expected.to_dict()
    assert record == theirs
    for name in arrays:  # Sums of up to 64 terms come in another order.
        np.testing.assert_allclose(arrays[name], their_arrays[name], rtol=64 * 2.0**-23)


@pytest.mark.filterwarnings("ignore:The static ranges")
@pytest.mark.parametrize("spec", ["int8", pytest.param("int8+smooth", marks=pytest.mark.slow)])
def test_the_plan_is_that_of_the_unpadded_batches(spec):
    padded = np.pad(TOKENS, [(0, 0), (N - LENGTH, 0)])
    found = jq.calibrate(attending, spec, PARAMS, [(padded,)], mask=lambda tokens: tokens != 0)
    assert_same_plan(found, jq.calibrate(attending, spec, PARAMS, [(TOKENS,)]))


@pytest.mark.slow
def test_whole_images_in_convolutions_loops_and_branches():
    def model(p, x):
        for w in p["kernels"]:
            x = lax.conv(x, w, (1,), "SAME")
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2), (1, 1, 2), "SAME").mean(2)
        x = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] @ p["a"]), (0, x))[1]
        return lax.cond(p["a"].sum() > 0, jnp.sin, jnp.cos, x) @ p["b"]

    params = {"kernels": list(normal(2, 4, 4, 3)), "a": normal(4, 4), "b": normal(4, 4)}
    x = normal(3, 4, 6)
    padded, spec = np.concatenate([x, np.full_like(x, np.nan)]), "u8:offset"
    found = jq.calibrate(model, spec, params, [(padded,)], mask=lambda x: np.arange(6) < 3)
    assert_same_plan(found, jq.calibrate(model, spec, params, [(x,)]))


@pytest.mark.slow
def test_what_the_padding_holds_changes_neither_gptq_nor_distill():
    params, keep = toys.stack(2), np.arange(128) < 100

    def prepared(fill):
        batches = [(np.where(keep[:, None], x, np.float32(fill)),) for (x,) in toys.inputs(2)]
        how = (toys.scanned, "w=int3", params, batches)
        start = jq.gptq(*how, sequential=True, mask=lambda x: keep)
        return jq.distill(*how, steps=5, start=start, mask=lambda x: keep)

    toys.assert_same(prepared(0), prepared(1000))


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (TOKENS != 0, TypeError, "must be a function"),
        (lambda tokens: tokens, TypeError, "must return booleans"),
        (lambda tokens: tokens.T != 0, ValueError, r"shape \(5, 8\), but none"),
    ],
)
def test_bad_masks(mask, error, message):
    with pytest.raises(error, match=message):
        jq.calibrate(attending, "int8", PARAMS, [(TOKENS,)], mask=mask)


def test_a_mask_that_cannot_reach_a_site_is_refused():
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    rows = jax.P("rows")
    model = jax.shard_map(lambda w, x: x @ w, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
    with pytest.raises(ValueError, match="cannot follow values into shard_map"):
        jq.calibrate(model, "int8", PARAMS["out"], [(PARAMS["table"],)], mask=lambda x: x[:, 0] > 0)


def test_a_mask_passes_a_loop_whose_rows_stop_at_different_trips():
    def model(w, x):
        def halved(row):
            return lax.while_loop(lambda row: jnp.abs(row).max() > 1, lambda row: row / 2, row)

        return jax.vmap(halved)(x) @ w

    x = np.array([[6.0, 1.0], [-2.5, 0.5], [1.0, 1.0]], np.float32)
    w, keep = PARAMS["out"][:2], np.array([True, True, False])
    found = jq.calibrate(model, "int8", w, [(x,)], mask=lambda _: keep)
    assert_same_plan(found, jq.calibrate(lambda w, x: x @ w, "int8", w, [(x[:2] / [[8], [4]],)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        lambda x: lax.conv(x, np.ones((N, N, 2), np.float32), (1,), "VALID").swapaxes(1, 2),
        lambda x: jq.with_precision("int8")(lambda w, x: x.mT @ w)(PARAMS["out"], x),
    ],
    ids=["convolution", "decorated"],
)
def test_a_mask_passes_products_that_the_plan_leaves_alone(step):
    def model(p, x):
        return step(x) @ p["out"]

    x, plan = normal(2, N, LENGTH), {":out": "int8"}
    padded = np.pad(x, [(0, 0), (0, 0), (0, N - LENGTH)], constant_values=1000)
    batches = [(np.full_like(padded, 1000),), (padded,)]
    found = jq.calibrate(model, plan, PARAMS, batches, mask=lambda x: x[:, :1] != 1000)
    assert_same_plan(found, jq.calibrate(model, plan, PARAMS, [(x,)]))
