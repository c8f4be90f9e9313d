"""Where weights and activations are rounded differently, the right operand is the weight."""

import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from tests.core.oracle import assert_close, normal, round_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

W, X = jnp.asarray(normal(0, 16, 16)), jnp.asarray(normal(1, 4, 16))
ROUNDED = round_rows(W, [0], 4)
Q = jq.quantize(W, "int4", 0)


def twice(w, x):
    return jnp.tanh(x @ w) @ w


def call(fn, *args, weights=(), **kwargs):
    options = {"weights": weights} if weights != () else {}
    return lambda: jq.with_precision("w=int4", **options)(fn)(*args, **kwargs)


class Holder:
    w = W

    def apply(self, x):
        return twice(self.w, x)


CLEAR = {
    "first": call(twice, W, X),
    "by keyword": call(twice, x=X, w=W),
    "jitted, by keyword": call(jax.jit(twice), x=X, w=W),
    "named, but by position": call(lambda x, p: twice(p, x), X, W, weights="p"),
    "numbered, but by keyword": call(lambda x, p: twice(p, x), X, p=W, weights=1),
    "weights in the closure": call(lambda x: twice(W, x), X),
    "the same, whatever the name": call(jax.jit(lambda a, scale: twice(W, a * scale)), X, X**0),
    "the same, on the left": call(lambda x: (W.T @ jnp.tanh(W.T @ x)).T, X.T),
    "a method": call(Holder.apply, Holder(), X),
    "input in the closure": call(lambda params: twice(params["w"], X), {"w": W}),
    "the same, jitted": call(jax.jit(lambda tree: twice(tree["w"], X)), {"w": W}),
    "on the left, by its name": call(lambda w, x: (w.T @ jnp.tanh(w.T @ x)).T, W, X.T),
    "on the left, by the other name": call(lambda a, x: (a.T @ jnp.tanh(a.T @ x)).T, W, X.T),
    "a carry": call(lambda carry, mask: twice(W, carry["h"] * mask), {"h": X}, X**0),
    "prepared, and second": call(lambda a, b: twice(b["w"], a), X, {"w": Q}),
    "given": call(lambda a, b: (a.T @ jnp.tanh(a.T @ b)).T, W, X.T, weights=0),
}


@pytest.mark.parametrize("case", CLEAR)
def test_only_the_weight_is_rounded(case):
    assert_close(CLEAR[case](), twice(ROUNDED, X))


DOUBTFUL = {
    "second": call(lambda x, w: x @ w, X, W),
    "second, and on the left": call(lambda x, w: w @ x, X.T, W),
    "second, in a tree": call(lambda a, b: a @ b["w"], X, {"w": W}),
    "after tokens": call(lambda a, b: b[0][a] @ b[1], jnp.arange(3), [W, W]),
    "after a batch": call(lambda batch, p: batch["x"] @ p["w"], {"x": X}, {"w": W}),
    "after a setting": call(lambda mode, p, x: x @ p, "eval", W, X),
    "beside a constant": call(lambda x, w: x @ W @ w, X, W),
    "no names": call(jnp.matmul, X, W),
    "either closed over": call(lambda a: W @ a, X.T),
    "named a weight, but used as an input": call(lambda p: p @ W, X),
    "after a cache": call(lambda cache, x: x @ W @ cache["k"].T, {"k": X}, X),
    "no input": call(lambda p: p[0] @ p[1], [X, W]),
    "absent": call(twice, W, X, weights="params"),
    "beyond the last": call(twice, W, X, weights=2),
    "backward": lambda: jq.with_precision("int8", backward=("int8", "native"))(jnp.matmul)(X, W),
    "listing": lambda: jq.contractions(jnp.matmul, "w4a8", X, W),
    "report": lambda: jq.error_report(jnp.matmul, "w4a8", X, W),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_doubt_is_an_error(case):
    with pytest.raises(ValueError, match="weights="):
        DOUBTFUL[case]()


def test_a_plan_remembers_whether_the_weights_were_named(tmp_path):
    jq.save(tmp_path / "plans", [jq.Plan("int8"), jq.Plan("int8", weights=0)])
    presumed, named = (plan.replace(rules="w4a16") for plan in jq.load(tmp_path / "plans"))
    assert (repr(presumed), repr(named)) == (
        "Plan('w=int4/128')",
        "Plan('w=int4/128', weights=(0,))",
    )
    assert jq.contractions(jnp.matmul, named, W, X.T)[0].weights == (True, False)
    with pytest.raises(ValueError, match="weights="):
        jq.contractions(jnp.matmul, presumed, W, X.T)
