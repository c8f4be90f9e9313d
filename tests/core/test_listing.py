"""Nothing stays native in silence."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas

import jaxquant as jq
from tests.core.oracle import assert_close, assert_product, int_matmul, normal

W, X = normal(0, 8, 8), normal(1, 4, 8)
PARAMS = {"layers": [{"w": W}, {"w": W}], "wte": W}


def model(params, x):
    for i, layer in enumerate(params["layers"]):
        with jax.named_scope(f"block{i}"):
            x = jax.jit(jax.named_call(jnp.matmul, name="mlp"))(x, layer["w"])
    x = (x @ x.T) @ x
    with jax.named_scope("head"):
        return x @ params["wte"].T.astype(jnp.float32)


def test_what_a_site_says():
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (PARAMS, X))
    sites = jq.contractions(model, {"*head*": "native", "#2": "int3", "block*": "int8"}, *shapes)
    assert [(s.name, str(s.precision), s.reason) for s in sites] == [
        ("block0/mlp:layers/0/w", "int8", None),
        ("block1/mlp:layers/1/w", "int8", None),
        ("", "native", "no pattern matches its path"),
        ("#2", "int3", None),
        ("head:wte", "native", "the plan says native"),
    ]
    head = sites[-1]
    assert (head.lhs_shape, head.rhs_shape, head.out_shape) == ((4, 8), (8, 8), (4, 8))
    assert (head.flops, head.out_dtype, head.backend) == (2 * 4 * 8 * 8, jnp.float32, "xla")
    assert head.weights == (False, True) and "test_listing.py" in head.source
    assert "head:wte" in str(sites) and "3 of 5 sites replaced" in str(sites)


def test_paths_survive_grad_and_vmap():
    f = jax.grad(lambda p, x: jax.vmap(model, (None, 0))(p, x[None]).sum(), 1)
    assert [s.path for s in jq.contractions(f, "int8", PARAMS, X)].count("head:wte") == 2


def test_names_stay_text():
    sites = jq.contractions(lambda p, x: x @ p["<b>\x1b"], "int8", {"<b>\x1b": W}, X)
    assert "<b>" not in sites._repr_html_() and "&lt;b&gt;" in sites._repr_html_()
    assert "\x1b" not in str(sites)


def test_a_slice_is_a_listing_too():
    assert "1 of 1 sites replaced" in str(jq.contractions(model, "int8", PARAMS, X)[:1])


def weights_of(f, *args, **options):
    return [(s.path, s.weights) for s in jq.contractions(f, jq.Plan("int8", **options), *args)]


def test_what_counts_as_a_weight():
    p = {"w": W, "gain": W[0], "stack": W[None]}
    rhs = (False, True)
    assert weights_of(lambda p, x, s: x @ (p["w"] * p["gain"] * s), p, X, 2.0) == [(":w", rhs)]
    assert weights_of(jax.jit(lambda p, x, s: x @ (p["w"] * s)), p, X, 2.0) == [(":w", rhs)]
    assert weights_of(lambda p, x: x @ (p["w"] * x[0]), p, X) == [("", (False, False))]
    assert weights_of(lambda p, x: W @ x.T, p, X) == [("", (True, False))]
    assert weights_of(lambda x, p: x @ p["w"], X, p, weights=1) == [(":w", rhs)]
    assert weights_of(lambda x, p: x @ p["w"], X, p, weights=(0, 1)) == [(":1/w", (True, True))]
    by_keyword = jq.contractions(lambda x, p: x @ p["w"], jq.Plan("int8", weights="p"), X, p=p)
    assert by_keyword[0].path == ":w"

    def looped(p, x):
        # The carry starts as a weight, but takes in the input on the way.
        return lax.fori_loop(0, 3, lambda i, c: c @ p["stack"][i] + x[0], p["w"])

    assert weights_of(looped, p, X) == [(":stack", rhs)]
    assert jq.contractions(looped, "int8", p, X)[0].repeats == 3


def in_pallas(w, x):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, w)


@pytest.mark.parametrize(
    ("f", "plan", "reason"),
    [
        (lambda w, x: x.astype(int) @ w.astype(int), "int4", "integer product"),
        (lambda w, x: jnp.einsum("i,j->ij", x[0], w[0]), "int4", "outer product"),
        (lambda w, x: x @ w, jq.Plan("int4", min_flops=513), "min_flops"),
        (lambda w, x: x @ x.T, "w=int4", "no weight"),
        (lambda w, x: (1j * x) @ w, "int4", "complex"),
        (in_pallas, "int4", "opaque"),
        (lambda w, x: jnp.linalg.cholesky(jnp.diag(1 + w[0] ** 2)), "int4", "opaque"),
    ],
)
def test_a_native_site_has_a_reason_and_warns(f, plan, reason):
    (site,) = jq.contractions(f, plan, W, X)
    assert reason in site.reason and site.precision.kind is jq.Kind.NATIVE
    with pytest.warns(UserWarning, match=f"Nothing was replaced.*{reason}") as caught:
        assert_close(jq.with_precision(plan)(f)(W, X), f(W, X))
    assert caught[0].filename == __file__


def test_custom_root_is_replaced():
    def f(w, x):
        return lax.custom_root(lambda y: y - x, x, lambda _, y: y @ w, lambda _, y: y)

    assert_product(jq.with_precision("int4")(f)(W, X), int_matmul(X, W))


def test_idle_patterns_warn():
    with pytest.warns(UserWarning, match=r"'\*haed\*' matches no site.*'head:wte'"):
        jq.with_precision({"*haed*": "native", "*": "int8"})(model).trace(PARAMS, X)
    with pytest.warns(UserWarning, match=r"'\*head\*' has no effect"):
        jq.contractions(model, {"*": "int8", "*head*": "native"}, PARAMS, X)
    with pytest.warns(UserWarning, match="no dot_general"):
        jq.with_precision("int8")(jnp.sin)(X)


def test_a_plan_that_does_what_it_says_is_quiet():
    with warnings.catch_warnings(action="error"):
        jq.with_precision({"*head*": "native", "*": "int8"}, min_flops=512)(model).trace(PARAMS, X)
        jq.with_precision("native")(model).trace(PARAMS, X)


def test_the_target_chooses_the_rescaling():
    (site,) = jq.contractions(jnp.matmul, jq.Plan("ozaki", rescaling=jq.Rescaling.DIRECT), X, W)
    assert site.precision.rescaling is jq.Rescaling.DIRECT
    assert site.precision.variant is jq.OzakiVariant.SLICING


@pytest.mark.parametrize("case", ["product", "gradient", "attention", "factorization"])
def test_an_inner_decorators_sites_show_the_backend_that_runs(case):
    big, heads = normal(0, 256, 256), normal(1, 2, 200, 32)
    spec, fn, args = {
        "product": ("int8", lambda w, x: x @ w, (big, big)),
        "gradient": ("int8", lambda w, x: jnp.tanh(x @ w).sum(), (big, big)),
        "attention": ("f32", lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v, [heads] * 3),
        "factorization": ("ozaki", jnp.linalg.cholesky, [jnp.eye(600)]),
    }[case]
    for backend in ("auto", "xla"):
        inner = jq.with_precision(spec, backend=backend, backward=spec, weights=None)(fn)
        inner = jax.grad(inner) if case == "gradient" else inner
        has_kernel = "jaxquant_kernel" in jax.jit(inner).lower(*args).as_text()
        listed = {site.backend for site in jq.contractions(inner, "native", *args)}
        assert listed == {"cpu" if has_kernel else "xla"}
