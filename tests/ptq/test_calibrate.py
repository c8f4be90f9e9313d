"""Calibration, against ranges worked out in NumPy."""

import contextlib
import gc
import sys
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq


def layer(p, x):
    return x @ p["w"]


def stack(p, x):
    return lax.scan(lambda x, w: (x @ w, None), x, p["w"])[0]


ONES = {"w": np.ones((4, 2), np.float32)}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def grid(plan, name=":w"):
    return plan.statics[name].static.lhs


def padded(length, peak):
    x = np.zeros((length, 4), np.float32)
    x[0, 0] = peak
    return (x,)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_padding_and_batch_shapes_do_not_change_the_range(method):
    plan = jq.calibrate(layer, "int8", ONES, iter([padded(3, 2), padded(11, 7)]), method=method)
    # Least squares may widen a step to put 2 on a level, but never clips 7 by a whole step.
    np.testing.assert_allclose(grid(plan).scale * 127, 7, rtol=1 / 127 if method == "mse" else 1e-6)


def test_the_scale_is_static_and_saturates():
    plan = jq.calibrate(layer, "int8", ONES, [padded(3, 127)])
    x = np.array([[1000, 0.4, 0, 0], [0.6, 0, 0, 0]], np.float32)
    np.testing.assert_allclose(jq.with_precision(plan)(layer)(ONES, x)[:, 0], [127, 1], rtol=1e-6)


def test_batches_are_streamed():
    alive = []

    def batches():
        for _ in range(8):
            gc.collect(0)
            assert sum(ref() is not None for ref in alive) <= 2
            x = jnp.ones((3, 4))
            alive.append(weakref.ref(x))
            yield (x,)

    jq.calibrate(layer, "int8", ONES, batches(), method="percentile")
    assert len(alive) == 8


def test_percentile_is_that_of_all_batches_together():
    parts = [normal(500, 4) * 0.1, normal(500, 4, seed=1) ** 3]
    plan = jq.calibrate(
        layer, "int8", ONES, [(x,) for x in parts], method="percentile", percentile=99
    )
    expected = np.percentile(np.abs(parts), 99, method="inverted_cdf")
    assert expected <= grid(plan).scale * 127 <= expected * (1 + 2**-7)


@pytest.mark.parametrize("spec", ["int4", "uint4"])
def test_least_squares_is_near_the_best_of_a_brute_force_search(spec):
    x = np.random.default_rng(0).laplace(size=(2000, 4)).astype(np.float32) + (spec == "uint4")
    found = grid(jq.calibrate(layer, spec, ONES, [(x,)], method="mse"))

    def error(scale, zero):
        low, high = (-7, 7) if spec == "int4" else (-zero, 15 - zero)
        return np.mean((np.clip(np.rint(x / scale), low, high) * scale - x) ** 2)

    zeros = [0] if spec == "int4" else range(16)
    best = min(error(scale, zero) for scale in np.linspace(0.2, 2, 200) for zero in zeros)
    # Candidates are 3% apart, and the error is at most quadratic in the step.
    assert error(found.scale, int(found.offset or 0)) <= best * 1.03**2
    assert error(np.abs(x).max() / 7, 7) > 1.5 * best, "inputs are too easy"


def test_an_offset_follows_the_range():
    x = np.array([[-10, 245, 0, 0]], np.float32)
    found = grid(jq.calibrate(layer, "uint8", ONES, [(x,)]))
    assert (float(found.scale), int(found.offset)) == (1, 10)


def test_each_block_gets_its_own_scale():
    x = np.array([[127, 1, 0, -254]], np.float32)
    plan = jq.calibrate(layer, "int8/2", ONES, [(x,)])
    np.testing.assert_allclose(grid(plan).scale, [[1, 2]], rtol=1e-6)
    np.testing.assert_allclose(jq.with_precision(plan)(layer)(ONES, x), -126, rtol=1e-6)


def test_each_layer_of_a_scan_gets_its_own_scale():
    params = {"w": np.stack([np.eye(4, dtype=np.float32) * 100] * 3)}
    x = np.full((2, 4), 127, np.float32)
    plan = jq.calibrate(stack, "int8", params, [(x,)])
    np.testing.assert_allclose(grid(plan).scale, [1, 1e2, 1e4], rtol=1e-6)
    small = jq.quantize_weights(stack, plan, params, x)
    np.testing.assert_allclose(jq.with_precision(plan)(stack)(small, x), x * 1e6, rtol=1e-5)


def test_sites_in_loops_branches_and_custom_rules():
    @jax.custom_jvp
    def sealed(w, x):
        return x @ w

    sealed.defjvp(lambda primals, tangents: (sealed(*primals), tangents[1]))

    def model(p, x):
        x = lax.while_loop(lambda x: x.max() < 100, lambda x: x @ p["loop"], x)
        x = lax.cond(x.max() > 0, lambda: x @ p["taken"], lambda: x @ p["skipped"])
        return sealed(p["sealed"], x)

    params = dict.fromkeys(["loop", "taken", "skipped", "sealed"], 10 * np.eye(4, dtype="f4"))
    with pytest.warns(UserWarning, match="':skipped' never ran"):
        plan = jq.calibrate(model, "int8", params, [(np.ones((1, 4), np.float32),)])
    ranges = {name: round(float(grid(plan, name).scale) * 127) for name in plan.statics}
    assert ranges == {":loop": 10, ":taken": 100, ":sealed": 1000}


def test_both_activations_of_a_product_whose_length_varies():
    def gram(_, x):
        return x.T @ (2 * x)

    plan = jq.calibrate(gram, "int8+rotate", {}, [padded(1, 127), padded(4, 127)])
    static = plan.statics[""].static
    np.testing.assert_allclose([static.lhs.scale, static.rhs.scale], [1, 2], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_names_the_first_site(bad):
    def model(p, x):
        def step(x, ws):
            return ((x @ ws["a"]) * ws["gain"]) @ ws["b"], None

        return lax.scan(step, x, p)[0]

    eyes = np.stack([np.eye(4, dtype=np.float32)] * 3)
    params = {"a": eyes, "b": eyes, "gain": np.array([1, bad, 1], np.float32)}
    with pytest.raises(ValueError, match=r"Batch 0 .* site ':b' .*test_calibrate.*, in layer 1"):
        jq.calibrate(model, "int8", params, [(np.ones((2, 4), np.float32),)])


@pytest.mark.parametrize("method", ["minmax", "dynamic"])
def test_a_calibrated_balance_is_folded_into_prepared_weights(method):
    spread = np.where(np.arange(64) % 16, 1, 1000).astype(np.float32)
    params, x = {"w": normal(64, 8) / spread[:, None]}, normal(32, 64, seed=1) * spread
    plan = jq.calibrate(layer, "int8+smooth", params, iter([(x,)]), method=method)
    assert (grid(plan) is None) == (method == "dynamic")

    def error(plan):
        y = jq.with_precision(plan)(layer)(jq.quantize_weights(layer, plan, params, x), x)
        return np.linalg.norm(y - layer(params, x)) / np.linalg.norm(layer(params, x))

    # Each side's step is at most 4.5 / 127 deviations, and rounding errs by a step over √12.
    assert error(plan) < np.sqrt(2) * 4.5 / 127 / np.sqrt(12) < error("int8") / 10


def test_sites_that_share_a_weight_share_its_balance():
    def twice(p, x):
        return x @ p["w"] + (x[:, ::-1] @ p["w"])

    def balances(fn, x):
        plan = jq.calibrate(fn, "int8+smooth", {"w": normal(4, 2)}, [(x,)], method="dynamic")
        return [entry.static.balance for entry in plan.statics.values()]

    x = normal(64, 4) * np.float32([1, 1, 1, 100])
    together = balances(layer, np.vstack([x, x[:, ::-1]]))
    np.testing.assert_allclose(balances(twice, x), together * 2, rtol=1e-6)
    assert not np.allclose(balances(layer, x), together), "inputs are too easy"


def on_both_sides(p, x, y):
    return jnp.inner(x, p["s"]), jnp.inner(p["s"], y)


def a_layer_on_each_side(p, x, y):
    return jnp.inner(x, p["w"][0]), jnp.inner(p["w"][1], y)


def in_a_scan_and_after_it(p, x, y):
    return lax.map(lambda gain: x * gain @ p["s"], p["gains"]), y @ p["s"]


def scanned_and_indexed(p, x, y):
    return lax.map(lambda w: x @ w, p["w"]), y @ p["w"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "key"),
    [
        (on_both_sides, "s"),
        (a_layer_on_each_side, "w"),
        (in_a_scan_and_after_it, "s"),
        (scanned_and_indexed, None),
    ],
)
def test_a_prepared_weight_suits_the_static_scales_of_all_its_sites(model, key):
    params = {"s": normal(4, 4), "w": normal(2, 4, 4), "gains": normal(2, 4)}
    loud = np.float32([1, 1, 1, 20])
    batch = normal(8, 4, seed=1) * loud, normal(8, 4, seed=2) * loud[::-1]
    plan = jq.calibrate(model, "int8+smooth", params, [batch])
    with contextlib.nullcontext() if key else pytest.warns(match="differ in their smoothing"):
        small = jq.quantize_weights(model, plan, params, *batch)
    assert [name for name in small if isinstance(small[name], jq.QArray)] == [key] * bool(key)
    fn = jq.with_precision(plan)(model)
    jax.tree.map(np.testing.assert_array_equal, fn(small, *batch), fn(params, *batch))


@pytest.mark.parametrize("mask", [None, lambda x: np.arange(4)[None] < 2])
def test_a_block_that_is_zero_or_masked_spans_the_others(mask):
    x = np.float32([[127, -254, 0, 0]])
    plan = jq.calibrate(layer, "int8/2", ONES, [(x,)], mask=mask)
    assert plan.statics[":w"].static.lhs.scale.tolist() == [[2, 2]]


def test_sharded_batches():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(padded(4, 127)[0][::-1], jax.P("x"))
        plan = jq.calibrate(layer, "int8", ONES, [(x,)], method="percentile")
    np.testing.assert_allclose(grid(plan).scale, 1, rtol=1e-6)


def test_nothing_is_donated_and_tqdm_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    params = {"w": jnp.ones((4, 4))}
    jq.calibrate(jax.jit(layer, donate_argnums=0), "int8", params, [padded(4, 1)] * 2)
    assert not params["w"].is_deleted()


@pytest.mark.parametrize("spec", ["mxfp4", "w=int4", "ozaki", "native"])
def test_nothing_to_calibrate_warns(spec):
    with pytest.warns(UserWarning, match="Nothing was calibrated"):
        assert jq.calibrate(layer, spec, ONES, [padded(3, 1)]) == jq.Plan(spec)


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        ([], {}, ValueError, "no batches"),
        (np.ones((2, 3, 4)), {}, TypeError, "iterable of tuples"),
        ([np.ones((3, 4))], {}, TypeError, "batch 0 is of type ndarray"),
        ([padded(3, 1)], {"method": "max"}, ValueError, "minmax"),
        ([padded(3, 1)], {"percentile": 0.999}, ValueError, "in percent"),
        ([padded(3, 1)], {"percentile": 101}, ValueError, "at most 100"),
    ],
)
def test_bad_arguments(batches, options, error, message):
    with pytest.raises(error, match=message):
        jq.calibrate(layer, "int8", ONES, batches, **options)


def relative_error(plan, params, x):
    y = jq.with_precision(plan)(layer)(params, x)
    return np.linalg.norm(y - x @ params["w"]) / np.linalg.norm(x @ params["w"])


@pytest.mark.parametrize("method", ["minmax", "dynamic"])
def test_a_channel_that_calibration_barely_saw(method):
    params, x = {"w": normal(64, 8)}, normal(32, 64, seed=1)
    quiet = x * np.where(np.arange(64) == 3, 1e-6, 1).astype(np.float32)
    plan = jq.calibrate(layer, "int8+smooth", params, [(quiet,)], method=method)
    assert relative_error(plan, params, x) < 2 * relative_error("int8", params, x)


@pytest.mark.slow
def test_the_balance_of_weights_alone_is_near_the_best_of_awqs_grid():
    w, x = normal(64, 8), normal(256, 64, seed=1) * np.where(np.arange(64) % 16, 1, 30).astype("f4")

    def awq(power):
        balance = np.abs(x).mean(0)[:, None] ** power
        step = np.abs(w * balance).max(0) / 7
        rounded = np.rint(w * balance / step) * step / balance
        return np.linalg.norm(x @ (rounded - w)) / np.linalg.norm(x @ w)

    plan = jq.calibrate(layer, "w=int4+smooth", {"w": w}, [(x,)], method="dynamic")
    # Its powers are 0.25 apart, so the nearest misses the best balance by 30 ** 0.125.
    best = min(map(awq, np.linspace(0, 1, 21)))
    assert relative_error(plan, {"w": w}, x) < best * 30**0.125 < awq(0)


def test_a_range_that_rounds_most_entries_to_zero_warns():
    x = np.ones((10, 4), np.float32)
    x[0] = 255
    with pytest.warns(UserWarning, match=r"':w' round most entries to zero, up to 90%.*\+smooth"):
        jq.calibrate(layer, "int8", ONES, [(x,)])
    x[0] = 253  # 1 is now above half a step.
    with warnings.catch_warnings(action="error"):
        jq.calibrate(layer, "int8", ONES, [(x,)])


def test_the_listing_says_that_a_dynamic_balance_couples_rows():
    (site,) = jq.contractions(layer, "int8+smooth", ONES, np.ones((3, 4), np.float32))
    assert "rows are coupled" in site.note and "jq.calibrate" in site.note
