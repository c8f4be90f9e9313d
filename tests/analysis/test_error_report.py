"""The error report, against int8 products in NumPy and against replacing one site at a time."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.analysis import harm


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def int8(x, w):
    sx, sw = np.abs(x).max(1, keepdims=True) / 127, np.abs(w).max(0) / 127
    return (np.rint(x / sx) @ np.rint(w / sw)) * sx * sw


def relative(y, exact):
    return np.linalg.norm(y - exact) / np.linalg.norm(exact)


def pair(p, x):
    return {"y": 0.001 * (x @ p["quiet"]) + x @ p["loud"], "note": "text"}


X = normal(64, 16)
PAIR = {"quiet": normal(16, 8, seed=1) ** 3, "loud": normal(16, 8, seed=2)}
# Two int8 runs differ by float32 rounding, 2**-23, in errors of about 2**-8.
RTOL = 2.0**-23 / 2.0**-8 * 30


@pytest.fixture(scope="module")
def report():
    return jq.error_report(pair, "int8", PAIR, X)


@pytest.fixture
def large(monkeypatch):
    """Has small functions treated as large ones are."""
    monkeypatch.setattr(harm, "_CHEAP", 0)


def test_own_error_and_harm_are_told_apart(report):
    exact = pair(PAIR, X)["y"]
    errors = {name: int8(X, w) - X @ w for name, w in PAIR.items()}
    loud, quiet = report
    assert (loud.path, quiet.path) == (":loud", ":quiet")
    assert quiet.error > loud.error and quiet.harm < loud.harm / 100
    for site, name in ((loud, "loud"), (quiet, "quiet")):
        assert site.error == pytest.approx(relative(int8(X, PAIR[name]), X @ PAIR[name]), RTOL)
    assert loud.harm == pytest.approx(relative(exact + errors["loud"], exact), RTOL)
    both = exact + errors["loud"] + 0.001 * errors["quiet"]
    assert report.total == pytest.approx(relative(both, exact), RTOL)


@pytest.mark.slow
def test_clipping_underflow_and_outliers():
    def layer(w, x):
        return x @ w

    w = np.ones((4, 1), np.float32)
    plan = jq.calibrate(layer, "int8", w, [(np.full((1, 4), 127, np.float32),)])
    (site,) = jq.error_report(
        layer, plan, w, np.array([[1000, 10, 0.25, 0], [127, 0, 0.4, 0]], "f4")
    )
    assert (site.clipped, site.underflow, site.outliers) == ((0.2, 0), (0.4, 0), (100, 1))


@pytest.mark.slow
def test_shares_count_native_sites_too():
    def model(p, x):
        return x @ p["a"] @ p["b"]

    params = {"a": normal(16, 8), "b": normal(8, 48)}
    a, b = jq.error_report(model, {":a": "int8"}, params, X)
    assert (a.flops_share, b.flops_share) == (0.25, 0.75)
    sizes = (64 * 16 + 16 * 8 + 64 * 8, 64 * 8 + 8 * 48 + 64 * 48)
    assert a.bytes_share == sizes[0] / sum(sizes)
    assert (b.harm, b.error, b.reason) == (0, 0, "no pattern matches its path")


def stack(p, x):
    return lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["w"])[0]


def harms_by_layer(w, x):
    def run(chosen):
        y = x
        for i, layer in enumerate(w):
            y = y + np.tanh(int8(y, layer) if i == chosen else y @ layer)
        return y

    return [relative(run(i), run(None)) for i in range(len(w))]


STACK = {"w": normal(12, 16, 16, seed=3) * np.geomspace(0.1, 0.001, 12, dtype="f4")[:, None, None]}


@pytest.mark.slow
def test_each_layer_of_a_scan_is_measured():
    report = jq.error_report(stack, "int8", STACK, X)
    found = [site.harm for site in sorted(report, key=lambda site: site.layer)]
    # Each of 12 layers adds a float32 rounding to both runs.
    np.testing.assert_allclose(found, harms_by_layer(STACK["w"], X), atol=24 * 2.0**-24)
    assert not any(site.estimated for site in report)


@pytest.mark.slow
def test_estimates_follow_the_true_harm_and_the_worst_are_measured(large):
    report = jq.error_report(stack, "int8", STACK, X)
    assert [site.estimated for site in report[:3]] == [False] * 3
    assert sum(site.estimated for site in report) >= 4
    found = [site.harm for site in sorted(report, key=lambda site: site.layer)]
    # The root of a sum of 64 squares has a deviation of 1/√128; allow four of them.
    np.testing.assert_allclose(found, harms_by_layer(STACK["w"], X), rtol=4 / 128**0.5)


@pytest.mark.slow
def test_the_number_of_compilations_does_not_grow_with_the_sites(large):
    calls = []

    def model(ws, x):
        calls.append(None)
        for w in ws:
            x = x + x @ w
        return x

    assert len(jq.error_report(model, "int8", list(STACK["w"]), X)) == 12
    assert len(calls) <= 3


@pytest.mark.slow
def test_sites_that_no_gradient_reaches_are_measured(large):
    @jax.custom_vjp
    def sealed(w, x):
        return x @ w

    sealed.defvjp(lambda w, x: (x @ w, None), lambda _, g: (None, g))

    def model(p, x):
        return stack(p, x) + lax.stop_gradient(x @ p["frozen"]) + sealed(p["sealed"], x)

    def looping(p, x):
        return lax.while_loop(lambda c: c[0] < 1, lambda c: (1, c[1] + 0), (0, model(p, x)))[1]

    params = STACK | {"frozen": normal(16, 16), "sealed": normal(16, 16, seed=1)}
    exact = model(params, X)
    for fn in (model, looping):
        sites = {site.path: site for site in jq.error_report(fn, "int8", params, X)}
        for name in ("frozen", "sealed"):
            expected = relative(exact + int8(X, params[name]) - X @ params[name], exact)
            assert sites[f":{name}"].harm == pytest.approx(expected, RTOL)


@pytest.mark.slow
@pytest.mark.parametrize("estimate", [False, True])
def test_an_offset_common_to_each_row_hides_nothing(estimate, request):
    def model(p, x):
        return stack(p, x) + (100 + 10 * (x @ p["shift"]))

    if estimate:
        request.getfixturevalue("large")
    params = STACK | {"shift": normal(16, 1) / 10}
    report = jq.error_report(model, "int8", params, X)
    # The shift moves the output most, but leaves the differences within a row as they are.
    exact, y = model(params, X), stack(params, X)
    moved = relative(y + 100 + 10 * int8(X, params["shift"]), exact)
    harms = np.array(harms_by_layer(STACK["w"], X))
    assert moved > harms[0] * np.linalg.norm(y) / np.linalg.norm(exact), "inputs are too easy"
    assert (report[0].path, report[0].layer) == (":w", (0,))
    found = {site.layer: site.harm for site in report}
    np.testing.assert_allclose([found[i,] for i in range(10)], harms[:10], rtol=4 / 128**0.5)


def test_integer_outputs_count_changes():
    (site,) = jq.error_report(lambda w, x: (x @ w).argmax(1), "int2", PAIR["loud"], X)
    quantized = jq.with_precision("int2")(jnp.matmul)(X, PAIR["loud"])
    assert site.harm == np.mean(quantized.argmax(1) != (X @ PAIR["loud"]).argmax(1)) > 0


def test_it_serves_ozaki_in_complex128(x64):
    a, b = (
        normal(8, 16, seed=i) / 3.0 + 1j * normal(8, 16, seed=i + 2).astype(float) for i in (0, 1)
    )

    def product(a, b):
        return a @ b.T

    (site,) = jq.error_report(product, "ozaki2:4", a, b)
    expected = relative(jq.with_precision("ozaki2:4")(product)(a, b), a @ b.T)
    assert expected > 1e-7
    # The native products differ by 2**-50 at most, in errors of more than 1e-7.
    assert [site.harm, site.error] == pytest.approx([expected] * 2, rel=2.0**-50 / 1e-7, abs=0)


@pytest.mark.slow
def test_sharded_arguments_and_shard_map(report):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))

    def mapped(p, x):
        return jax.shard_map(lambda p, x: pair(p, x)["y"], out_specs=jax.P("x"))(p, x)

    with jax.set_mesh(mesh):
        for fn in (pair, mapped):
            found = jq.error_report(
                fn, "int8", jax.device_put(PAIR, jax.P()), jax.device_put(X, jax.P("x"))
            )
            assert [s.error for s in found] == pytest.approx([s.error for s in report], RTOL)


def test_a_result_that_stops_being_finite_comes_first():
    def model(p, x):
        return x @ p["fine"], 1 / (x @ p["lost"])

    params = {"fine": np.array([1.0, 0.3], "f4"), "lost": np.array([1000.0, 1.0], "f4")}
    report = jq.error_report(model, "int8", params, np.array([0.0, 1.0], "f4"))
    assert (report[0].path, report[0].harm) == (":lost", np.inf)


@pytest.mark.slow
def test_text_html_records_and_plot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    name = "<b>$\\x$"
    report = jq.error_report(lambda p, x: x @ p[name], "int8", {name: PAIR["loud"]}, X)
    assert f"{report[0].harm:.1e}" in str(report[:1]) and name in str(report)
    assert "&lt;b&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()
    (record,) = json.loads(json.dumps(report.records()))
    assert (record["precision"], record["lhs_clipped"]) == ("int8", 0)
    ax = report.plot()
    ax.figure.canvas.draw()
    assert [bar.get_width() for bar in ax.patches] == [report[0].harm]
    pyplot.close(ax.figure)


def test_nothing_to_report_warns_and_shapes_are_refused():
    with pytest.warns(UserWarning, match="Nothing was replaced"):
        assert jq.error_report(jnp.sin, "int8", X) == ()
    with pytest.raises(TypeError, match="real arrays"):
        jq.error_report(pair, "int8", PAIR, jax.ShapeDtypeStruct(X.shape, X.dtype))


@pytest.mark.filterwarnings("error::UserWarning")
def test_stochastic_rounding_is_measured_with_its_own_noise_at_each_site():
    # Each 0.25 rounds to 1 or 0. With the same noise, the two sites' errors would cancel.
    w = np.full((2, 4096), 0.25, np.float32)
    w[0] = 7

    def model(p, x):
        return 1 + x @ p["a"] - x @ p["b"]

    x = np.array([0, 1], np.float32)
    report = jq.error_report(model, "w=int4+stochastic", {"a": w, "b": w.copy()}, x)
    # They differ with a chance of 3/8, and that share of 4,096 has a deviation of 0.008.
    assert report.total**2 == pytest.approx(3 / 8, abs=4 * 0.008)
