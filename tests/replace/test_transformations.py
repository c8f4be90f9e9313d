"""JAX's transformations work inside and outside the decorator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.core.oracle import assert_close, assert_product, int_matmul, normal

W, X, G = normal(0, 8, 8), normal(1, 8, 8), normal(2, 8, 8)
int4 = jq.with_precision("int4")


def product(w, x):
    return x @ w


@pytest.mark.parametrize("axes", [(None, 0), (None, 2), (1, None), (0, 0), (2, 1)])
@pytest.mark.parametrize("inside", [False, True])
def test_vmap_equals_a_loop(axes, inside):
    ws, xs = normal(3, 3, 8, 5), normal(4, 3, 4, 8)
    args = [
        a[0] if i is None else np.moveaxis(a, 0, i) for a, i in zip((ws, xs), axes, strict=True)
    ]
    f = int4(jax.vmap(product, axes)) if inside else jax.vmap(int4(product), axes)
    expected = [
        int_matmul(xs[i * (axes[1] is not None)], ws[i * (axes[0] is not None)]) for i in range(3)
    ]
    assert_product(f(*args), np.stack(expected))


def test_grad_inside_replaces_the_backward_products():
    dw, dx = int4(lambda w, x: jax.vjp(product, w, x)[1](G))(W, X)
    assert_product(dw, int_matmul(X.T, G))
    assert_product(dx, int_matmul(G, W.T))


def test_jvp_is_the_transpose_of_the_gradient():
    value, tangent = jax.jvp(int4(product), (W, X), (G, G))
    assert_product(value, int_matmul(X, W))
    assert_close(tangent, X @ G + G @ W)


def test_a_product_with_a_tangent_rounds_each_operand_once():
    f = jq.with_precision("int8", backward="int4")(product)
    assert_product(jax.jvp(lambda w: f(w, X), (W,), (G,))[1], int_matmul(X, G))


@pytest.mark.parametrize(
    ("backward", "bits"),
    [("int3", (3, 3)), (("int3", "native"), (3, None)), ({"*": ("native", "int5")}, (None, 5))],
)
@pytest.mark.parametrize("weight_is_lhs", [False, True])
def test_backward_sets_each_gradient(backward, bits, weight_is_lhs):
    f = (lambda w, x: (w.T @ x.T).T) if weight_is_lhs else product
    dw, dx = jax.vjp(jq.with_precision("int4", backward=backward)(f), W, X)[1](G)
    assert_close(dx, int_matmul(G, W.T, bits[0]) if bits[0] else G @ W.T)
    assert_close(dw, int_matmul(X.T, G, bits[1]) if bits[1] else X.T @ G)


def test_backward_alone_leaves_the_product_native():
    value, pull = jax.vjp(jq.with_precision("native", backward="int4")(product), W, X)
    assert_close(value, X @ W)
    assert_product(pull(G)[1], int_matmul(G, W.T))


def test_ozaki_is_differentiated_in_ozaki():
    # 2**24 + 1 - 2**24 is 0 when summed in float32 in any order but one, and so is its mirror.
    w = jnp.array([[2.0**24, 1, -(2.0**24)], [1, 2.0**24, -(2.0**24)], [2.0**24, -(2.0**24), 1]])
    gradient = jax.grad(lambda x: jq.with_precision("ozaki2:10")(product)(w, x).sum())
    np.testing.assert_array_equal(gradient(jnp.ones(3)), [1, 1, 1])
    assert not np.array_equal(jax.grad(lambda x: (x @ w).sum())(jnp.ones(3)), [1, 1, 1])


@pytest.mark.parametrize("spec", ["int8", "ozaki"])
def test_hessian_of_a_quadratic(spec):
    f = jq.with_precision(spec)(lambda w, x: x @ w @ x)
    assert_close(jax.hessian(f, 1)(W, X[0]), W + W.T)


def test_hessian_inside():
    hessian = jq.with_precision("ozaki2:9")(jax.hessian(lambda w, x: x @ w @ x, 1))(W, X[0])
    assert_close(hessian, W + W.T)


def test_gradient_through_an_iterative_solve():
    a = W @ W.T + 8 * np.eye(8, dtype=np.float32)
    solve = jq.with_precision("ozaki2:9")(
        lambda a, b: jax.scipy.sparse.linalg.cg(a, b, tol=1e-7)[0]
    )
    gradient = jax.grad(lambda b: solve(a, b).sum())(X[0])
    # The condition number multiplies the solver's roundings.
    assert_close(gradient, np.linalg.solve(a, np.ones(8)), roundings=16 * np.linalg.cond(a))


@pytest.mark.parametrize("inner", [product, jax.jit(product)])
def test_export_with_a_symbolic_batch(inner):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), jnp.float32)
    exported = jax.export.export(int4(inner), platforms=("cpu", "cuda", "tpu"))(W, rows)
    assert "jaxquant_dot" not in exported.mlir_module().split("#loc")[0]
    assert_product(exported.call(W, X[:3]), int_matmul(X[:3], W))


def test_exported_call_inside_is_listed():
    exported = jax.export.export(jax.jit(product))(W, X)
    (site,) = jq.contractions(exported.call, "int4", W, X)
    assert "opaque" in site.reason


def test_without_jit():
    with jax.disable_jit():
        assert_product(int4(jax.jit(product))(W, X), int_matmul(X, W))


def test_strict_promotion_and_x64():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_product(int4(product)(W, X), int_matmul(X, W))
    with jax.enable_x64(True):
        assert int4(product)(W, X).dtype == jnp.float32


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_survives(kind):
    mesh = jax.make_mesh((2, 2), ("i", "j"), (kind, kind))
    with jax.set_mesh(mesh):
        w, x = jax.device_put(W, P(None, "j")), jax.device_put(X, P("i"))
        value, pull = jax.vjp(int4(product), w, x)
        gradient = pull(jax.device_put(G, P("i", "j")))[0]
        batched = jax.vmap(int4(product), (None, 0))(w, x)
    assert value.sharding.is_equivalent_to(NamedSharding(mesh, P("i", "j")), 2)
    assert_product(value, int_matmul(X, W))
    assert_product(batched, int_matmul(X, W))
    assert_close(gradient, X.T @ G)


def test_convolution_with_explicit_sharding():
    x, kernel = normal(0, 4, 2, 6), normal(1, 3, 2, 2)
    conv = int4(lambda k, x: jax.lax.conv(x, k, (1,), "SAME"))
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (AxisType.Explicit,))):
        result = conv(kernel, jax.device_put(x, P("i")))
    assert result.sharding.spec[0] == "i"
    np.testing.assert_array_equal(result, conv(kernel, x))


def test_jit_shardings_survive():
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    rows, columns = NamedSharding(mesh, P("i")), NamedSharding(mesh, P(None, "i"))
    result = int4(jax.jit(product, in_shardings=(columns, rows), out_shardings=columns))(W, X)
    assert result.sharding.is_equivalent_to(columns, 2)
    assert_product(result, int_matmul(X, W))


def test_donation_survives():
    w, x = jnp.array(W), jnp.array(X)
    int4(jax.jit(product, donate_argnums=1))(w, x)
    assert x.is_deleted() and not w.is_deleted()


def test_compiler_options_survive():
    f = int4(jax.jit(product, compiler_options={"no_such_option": 1}))
    with pytest.raises(Exception, match="no_such_option"):
        f(W, X)
    f = int4(jax.jit(product, compiler_options={"xla_embed_ir_in_executable": True}))
    assert_product(f(W, X), int_matmul(X, W))
