"""Models from other libraries run unedited."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from tests.core.oracle import assert_close, int_conv2d, int_matmul, normal
from tests.partners import partner

X = normal(0, 5, 6)


def two_layers(w1, b1, w2, b2):
    """The first layer in int4, and the second native."""
    return np.maximum(int_matmul(X, w1) + b1, 0) @ w2 + b2


def check(apply, params, plan, paths, expected):
    assert [site.path for site in jq.contractions(apply, plan, params, X)] == paths
    decorated = jq.with_precision(plan)(apply)
    assert_close(decorated(params, X), expected)
    small = jq.quantize_weights(apply, plan, params, X)
    np.testing.assert_array_equal(decorated(small, X), decorated(params, X))


def test_linen():
    linen = partner("flax.linen")

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(3, name="head")(linen.relu(linen.Dense(8)(x)))

    params = Net().init(jax.random.key(0), X)
    layers = [params["params"][n][k] for n in ("Dense_0", "head") for k in ("kernel", "bias")]
    paths = ["Net/Dense_0:params/Dense_0/kernel", "Net/head:params/head/kernel"]
    check(Net().apply, params, {"*head*": "native", "*": "int4"}, paths, two_layers(*layers))


def test_linen_convolution_and_attention():
    linen = partner("flax.linen")
    image, conv = normal(0, 1, 5, 5, 2), linen.Conv(3, (2, 2), padding="VALID")
    params = conv.init(jax.random.key(0), image)
    result = jq.with_precision("int4")(conv.apply)(params, image)
    assert_close(result, int_conv2d(image, np.asarray(params["params"]["kernel"])))

    attention = linen.MultiHeadDotProductAttention(2)
    params = jax.eval_shape(attention.init, jax.random.key(0), X)
    sites = jq.contractions(attention.apply, "w=int4", params, X)
    assert [site.reason is None for site in sites] == [True, True, True, False, False, True]


def test_equinox():
    eqx = partner("equinox")
    net = eqx.nn.MLP(6, 3, 8, 1, key=jax.random.key(0))
    layers = [x for layer in net.layers for x in (layer.weight.T, layer.bias)]
    paths = [f"eqx.nn.MLP/eqx.nn.Linear:layers/{i}/weight" for i in (0, 1)]
    apply = eqx.filter_jit(lambda net, x: jax.vmap(net)(x))
    check(apply, net, {"*layers/0/*": "int4"}, paths, two_layers(*layers))

    decorated = jq.with_precision("int4")(apply)
    gradient = eqx.filter_grad(lambda net: decorated(net, X).sum())(net)
    np.testing.assert_array_equal(gradient.layers[1].bias, [5, 5, 5])


def test_nnx():
    nnx = partner("flax.nnx")

    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.hidden, self.head = nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)

        def __call__(self, x):
            return self.head(nnx.relu(self.hidden(x)))

    net = Nnx(nnx.Rngs(0))
    layers = [x[...] for layer in (net.hidden, net.head) for x in (layer.kernel, layer.bias)]
    paths = [":hidden/kernel/value", ":head/kernel/value"]
    check(lambda net, x: net(x), net, {"*hidden*": "int4"}, paths, two_layers(*layers))


def test_nnx_updates_its_state():
    nnx = partner("flax.nnx")
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Linear(6, 4, rngs=rngs),
        nnx.BatchNorm(4, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    step = jq.with_precision("int4")(nnx.jit(lambda net, x: net(x)))
    first, second = step(net, X), step(net, X)
    assert not jnp.array_equal(first, second), "the random stream did not advance"
    mean = int_matmul(X, net.layers[0].kernel[...]).mean(0)
    assert_close(net.layers[1].mean[...], 0.75 * mean)
