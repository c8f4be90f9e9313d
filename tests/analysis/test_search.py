"""The search, against running its answer and against trying every alternative."""

import functools
import itertools
import warnings

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies

import jaxquant as jq
from jaxquant.analysis import harm
from jaxquant.analysis.mixes import rules_for
from tests.pairs import slow


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def relative(y, exact):
    return np.linalg.norm(y - exact) / np.linalg.norm(exact)


def error(fn, plan, params, x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return relative(jq.with_precision(plan)(fn)(params, x), fn(params, x))


def rounded(x, axis, bits):
    step = np.abs(x).max(axis, keepdims=True) / (2 ** (bits - 1) - 1)
    return np.rint(x / step) * step


def three(p, x):
    return x @ p["a"] + 0.1 * (x @ p["b"]) + 0.001 * (x @ p["c"])


X = normal(64, 16)
THREE = {name: normal(16, 8, seed=ord(name)) for name in "abc"}


@pytest.mark.parametrize("tolerance", [0.012, *slow(0.003, 0.3)])
def test_it_finds_the_cheapest_of_all_mixes(tolerance):
    def outcome(bits):
        products = (
            rounded(X, 1, n) @ rounded(THREE[name], 0, n)
            for name, n in zip("abc", bits, strict=True)
        )
        return relative(sum(map(np.multiply, (1, 0.1, 0.001), products)), three(THREE, X))

    mixes = [bits for bits in itertools.product((4, 8, 32), repeat=3) if outcome(bits) <= tolerance]
    plan = jq.search_precision(
        three, THREE, iter([(X,)]), candidates=["int8", "int4"], tolerance=tolerance
    )
    found = tuple(site.precision.parameter or 32 for site in jq.contractions(three, plan, THREE, X))
    assert found == min(mixes, key=sum)


@pytest.mark.slow
def test_a_deep_model_gets_a_few_rules_that_survive_saving(monkeypatch, tmp_path):
    monkeypatch.setattr(harm, "_CHEAP", 0)
    spread = np.where(np.arange(16), 1, 300).astype(np.float32)

    def model(p, x):
        for block in p["blocks"]:
            x = x + jnp.tanh(x @ block["up"]) @ block["down"]
        return (x * spread) @ p["head"]

    blocks = [
        {"up": normal(16, 16, seed=i) / 4, "down": normal(16, 16, seed=i + 9) / 99}
        for i in range(7)
    ]
    params = {"blocks": blocks, "head": normal(16, 8) / spread[:, None]}
    plan = jq.search_precision(
        model, params, [(X,)], candidates=["int8", "int8+smooth"], tolerance=0.02
    )
    assert {pattern: str(p) for pattern, p in plan.rules} == {":head": "int8+smooth", "*": "int8"}
    assert error(model, plan, params, X) <= 0.02 < error(model, "int8", params, X)
    jq.save(tmp_path / "plan.safetensors", plan)
    loaded = jq.load(tmp_path / "plan.safetensors")
    assert loaded == plan
    small = jq.quantize_weights(model, loaded, params, X)
    assert relative(jq.with_precision(loaded)(model)(small, X), model(params, X)) <= 0.02


def layer(p, x):
    return x @ p["a"]


def test_it_says_when_only_native_will_do():
    with pytest.warns(UserWarning, match=r"Nothing but native .* closest was Plan\('int8'\)"):
        plan = jq.search_precision(
            layer, THREE, [(X,)], candidates=["int8", "int4"], tolerance=1e-6
        )
    assert plan == jq.Plan("native")


@pytest.mark.slow
def test_every_batch_and_every_output_must_pass():
    def model(p, x):
        return {"large": 1e6 * (x @ p["a"]), "small": (x[:, 1:] @ p["b"][1:], x[:, 0] * 0)}

    hard = X[:8].copy()
    hard[:, 1] = 1000
    params = THREE | {"b": THREE["b"] * (np.arange(16) != 1)[:, None]}
    plan = jq.search_precision(model, params, [(X,), (hard,)], candidates="int8", tolerance=0.02)
    assert plan == jq.Plan({":b": "native", "*": "int8"})


def test_a_metric_replaces_the_relative_error():
    def first_column(y, native):
        return jnp.abs(y - native)[:, 0].max()

    def model(p, x):
        return jnp.concatenate([x @ p["a"], 1000 * (x @ p["b"])], 1)

    plan = jq.search_precision(
        model, THREE, [(X,)], candidates=["int2"], tolerance=1e-4, metric=first_column
    )
    assert [str(s.precision) for s in jq.contractions(model, plan, THREE, X)] == ["native", "int2"]


def test_sites_that_do_harm_only_together_are_mixed():
    def spoiled(y, native):
        return (y != native).any(0).all()

    def model(p, x):
        return jnp.concatenate(
            [x @ p[name][:, :n] for name, n in {"a": 8, "b": 1, "c": 4}.items()], 1
        )

    x, params = np.rint(8 * X), jax.tree.map(lambda w: np.rint(8 * w), THREE)
    plan = jq.search_precision(
        model, params, [(x,)], candidates=["int2"], tolerance=0, metric=spoiled
    )
    assert plan == jq.Plan({":b": "native", "*": "int2"})


def test_it_finds_the_fewest_moduli(x64):
    params, x = {"a": THREE["a"].astype(float) / 3}, X.astype(float) / 7
    candidates = [f"ozaki2:{n}" for n in range(20, 0, -1)]
    plan = jq.search_precision(layer, params, [(x,)], candidates=candidates, tolerance=1e-9)
    count = plan.precision_at(":a").parameter
    assert error(layer, plan, params, x) <= 1e-9 < error(layer, f"ozaki2:{count - 1}", params, x)


@hypothesis.given(
    strategies.lists(
        strategies.tuples(strategies.text("ab12/[]*?", max_size=3), strategies.integers(2, 4)),
        min_size=1,
        max_size=16,
    )
)
@hypothesis.settings(max_examples=200)
def test_rules_give_each_site_its_own_precision_whatever_its_name(sites):
    wanted, seen = {}, []
    for path, bits in sites:
        seen.append(path)
        wanted[path, path if seen.count(path) == 1 else f"{path}#{seen.count(path)}"] = f"int{bits}"
    plan = jq.Plan(rules_for(wanted))
    assert {site: str(plan.precision_at(*site)) for site in wanted} == wanted


def test_nothing_is_donated():
    params = jax.tree.map(jnp.asarray, {"a": normal(16, 16)})
    fn = jax.jit(layer, donate_argnums=0)
    jq.search_precision(fn, params, [(X[:16],)], candidates=["int8"], tolerance=1)
    assert not params["a"].is_deleted()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tolerance": -1}, ValueError, "0 or more"),
        ({"tolerance": float("nan")}, ValueError, "0 or more"),
        ({"candidates": []}, ValueError, "no candidates"),
        ({"candidates": ["int9"]}, ValueError, "not a precision spec"),
        ({"metric": jnp.subtract}, TypeError, "one real number"),
        ({"batches": [(X * np.nan,)]}, ValueError, "batch 0 holds NaN"),
    ],
)
def test_bad_arguments(options, error, message):
    usual = {"batches": [(X,)], "candidates": ["int8"], "tolerance": 0.1}
    with pytest.raises(error, match=message):
        jq.search_precision(layer, THREE, **usual | options)


@pytest.mark.parametrize("room", [420, pytest.param(800, marks=pytest.mark.slow)])
def test_it_finds_the_most_accurate_of_all_mixes_that_fit(room):
    def outcome(bits):
        weights = {name: rounded(THREE[name], 0, n) for name, n in zip("abc", bits, strict=True)}
        return relative(three(weights, X), three(THREE, X))

    size = {4: 64 + 32, 8: 128 + 32, 32: 512}
    mixes = [bits for bits in itertools.product(size, repeat=3) if sum(map(size.get, bits)) <= room]
    plan = jq.search_precision(
        three, THREE, [(X,)], candidates=["w=int8", "w=int4"], max_bytes=room
    )
    found = tuple(site.precision.parameter or 32 for site in jq.contractions(three, plan, THREE, X))
    assert found == min(mixes, key=outcome)
    assert jq.sizes(jq.quantize_weights(three, plan, THREE, X)).nbytes == sum(map(size.get, found))


def test_a_size_that_cannot_be_met_and_one_that_needs_nothing():
    search = functools.partial(jq.search_precision, three, THREE, [(X,)], candidates=["w=int4"])
    with pytest.raises(ValueError, match="at least 288 bytes"):
        search(max_bytes=287)
    with pytest.raises(TypeError, match="needs a tolerance=, a max_bytes="):
        search()
    assert search(max_bytes=3 * 512) == jq.Plan("native")


def test_native_alone_fits_or_is_refused():
    how = (lambda p, x: x @ p["w"], {"w": np.ones((4, 2), "f4")}, [(np.ones((3, 4), "f4"),)])
    assert jq.search_precision(*how, candidates=["native"], max_bytes=32) == jq.Plan("native")
    with pytest.raises(ValueError, match="at least 32 bytes"):
        jq.search_precision(*how, candidates=["native"], max_bytes=31)
