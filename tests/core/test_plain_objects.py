"""Arguments that are no pytrees, and hold arrays."""

import dataclasses
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.core.oracle import assert_product, int_matmul, normal

W, X = normal(0, 8, 8), normal(1, 8, 8)
ROUNDED = int_matmul(X, W)
int4 = jq.with_precision("int4", weights=None)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def remember(self, x):
        self.last = x @ W


class Slotted:
    __slots__ = ("w",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: Plain


def test_a_replaced_array_is_used_however_deep_it_lies():
    slotted, space, inner = Slotted(), types.SimpleNamespace(w=W), Plain(w=W)
    slotted.w, layers, table = W, [W], {"w": W}
    model = Plain(layers=layers, table=table, inner=inner, slotted=slotted, space=space, sign=[1.0])
    model.itself, traces = model, []

    @int4
    def f(frozen, x):
        m = frozen.inner
        traces.append(None)
        weights = [m.layers[0], m.table["w"], m.inner.w, m.slotted.w, m.space.w]
        return m.sign[0] * x @ (sum(w is W for w in weights) % 2 * 2 * W - W)

    changes = [
        lambda: None,
        lambda: layers.__setitem__(0, -W),
        lambda: table.update(w=-W),
        *(lambda holder=holder: setattr(holder, "w", -W) for holder in (inner, slotted, space)),
        lambda: model.sign.__setitem__(0, -1.0),
    ]
    for count, change in enumerate(changes):
        change()
        for _ in range(2):
            assert_product(f(Frozen(model), X), (-1) ** count * ROUNDED)
        assert len(traces) == count + 1


def test_a_long_chain_of_objects():
    model = Plain(w=W)
    for _ in range(3000):
        model = Plain(w=W, before=model)
    assert_product(int4(lambda m, x: x @ m.w)(model, X), ROUNDED)


def test_no_array_outlives_its_object_or_its_place_in_it():
    f, kept, alive = int4(lambda m, x: x @ m.w), Plain(), []
    for model in (Plain, Plain, lambda: kept, lambda: kept):
        model = model()
        model.w = jnp.array(W)
        f(model, X)
        alive.append(weakref.ref(model.w))
    gc.collect()
    assert [ref() is not None for ref in alive] == [False, False, False, True]


@pytest.mark.parametrize(
    ("write", "place"),
    [
        (lambda m, y: setattr(m, "w", y), r"Plain\.w"),
        (lambda m, y: setattr(m, "new", {"y": (y,)}), r"Plain\.new"),
        (lambda m, y: m.log.append(y), r"Plain\.log\[1\]"),
    ],
)
def test_storing_an_array_is_refused_and_undone(write, place):
    model = Plain(w=W, log=[1])
    with pytest.raises(TypeError, match=f"stores an array in {place}.*pytree"):
        int4(lambda m, x: write(m, x @ m.w))(model, X)
    assert model.w is W and model.log == [1] and vars(model).keys() == {"w", "log"}


def test_storing_in_self_or_in_the_closure():
    model = Plain()
    for method in (model.remember, jax.jit(model.remember)):
        with pytest.raises(TypeError, match=r"Plain\.last"):
            int4(method)(X)
    assert not vars(model)
    with pytest.raises(TypeError, match=r"model\.last"):
        int4(lambda x: model.remember(x))(X)
    assert not vars(model)


def test_a_numpy_array_that_is_changed_in_place_is_noticed():
    model, run = Plain(), int4(lambda m, x: x @ m.w)
    model.w = np.eye(8, dtype=np.float32)
    before = run(model, X)
    model.w *= -2
    np.testing.assert_array_equal(run(model, X), -2 * before)
