"""`calibrate(loss=)`, against curvatures that are worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.ptq.losses import curvatures
from jaxquant.ptq.running import Model
from tests.ptq.toys import normal

ROWS = 4096
# A mean of that many squares of normal numbers is within five of its standard deviations.
SAMPLING = 5 * (2 / ROWS) ** 0.5


def measured(model, params, x, loss, mask=None):
    return curvatures(Model.of(model, "int8", mask), params, [(x,)], loss)


def test_each_layer_of_a_scan_has_the_curvature_of_all_that_follows():
    def model(p, x):
        return lax.scan(lambda x, w: (x @ w, None), x, p["w"])[0]

    w = normal(2, 8, 8)
    found = measured(model, {"w": w}, normal(ROWS, 8, seed=1), "mse")[":w"]
    for layer, rest in enumerate([w[0] @ w[1], w[1]]):
        np.testing.assert_allclose(found[layer,] / ROWS, np.square(rest).sum(1), rtol=SAMPLING)


def test_a_layer_that_a_rule_singles_out_is_weighed_under_its_own_name():
    def model(p, x):
        return lax.scan(lambda x, w: (x @ w, None), x, p["w"])[0]

    w, plan = normal(2, 8, 8), {"*@0": "int4", "*": "int8"}
    found = curvatures(Model.of(model, plan), {"w": w}, [(normal(ROWS, 8, seed=1),)], "mse")
    expected = np.square(w[0] @ w[1]).sum(1)
    np.testing.assert_allclose(found[":w@0"][0,] / ROWS, expected, rtol=SAMPLING)


def test_logits_have_fishers_curvature_where_the_mask_keeps_them():
    w, row = normal(8, 5) / 4, normal(8, seed=1)
    x = np.concatenate([np.tile(row, (ROWS, 1)), np.full((ROWS, 8), np.nan, np.float32)])
    found = measured(lambda p, x: x @ p["w"], {"w": w}, x, "kl", lambda x: np.isfinite(x[:, 0]))
    p = np.exp(row @ w) / np.exp(row @ w).sum()
    expected = np.diag(w @ (np.diag(p) - np.outer(p, p)) @ w.T)
    np.testing.assert_allclose(found[":w"][()] / ROWS, expected, rtol=SAMPLING)


def test_balances_spare_the_channels_that_reach_the_output():
    # The first eight channels feed outputs that are then magnified, which the site cannot see.
    w, gain = normal(64, 64), np.where(np.arange(64) < 8, 1, 1 / 64).astype(np.float32)
    w[8:, :8] = 0

    def model(p, x):
        return x @ p["w"] * gain

    x, new, errors = normal(256, 64, seed=1), normal(256, 64, seed=2), []
    for loss in (None, "mse"):
        spec = "w=int8,a=int4+smooth+rotate"
        plan = jq.calibrate(model, spec, {"w": w}, iter([(x,)]), method="dynamic", loss=loss)
        result = jq.with_precision(plan)(model)({"w": w}, new)
        errors.append(jnp.linalg.norm(result - model({"w": w}, new)))
    # Noise spreads over 64 channels. If 8 of them hold all the signal, it is √8 times smaller.
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize(
    ("finish", "loss", "message"),
    [
        (lambda y: y, jnp.sum, "loss must be 'kl', 'mse' or None"),
        (lambda y: y.sum(), "kl", "takes logits"),
        (lambda y: y.argmax(), "mse", "returns no float"),
        (lambda y: jax.lax.while_loop(lambda y: y.sum() > 9, jnp.sin, y), "mse", "reverse mode"),
    ],
)
def test_a_loss_that_cannot_be_followed_is_refused(finish, loss, message):
    params, batches = {"w": normal(8, 4)}, [(normal(3, 8),)]
    with pytest.raises(ValueError, match=message):
        jq.calibrate(lambda p, x: finish(x @ p["w"]), "int8+smooth", params, batches, loss=loss)
