"""Distillation, judged by the decorated function on new inputs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.ptq import adjustments, gradients
from jaxquant.ptq.running import Model
from jaxquant.ptq.student import Student
from tests.ptq.toys import assert_same, error, inputs, normal, scanned, stack

SPEC, PARAMS, BATCHES = "w=int3", stack(6), inputs(4)
(NEW,) = inputs(1, seed=50)[0]


def nearest(spec):
    return jq.quantize_weights(scanned, spec, PARAMS, NEW)


@pytest.mark.slow
def test_it_lowers_the_error_by_scales_alone():
    start = jq.gptq(scanned, SPEC, PARAMS, BATCHES)
    small = jq.distill(scanned, SPEC, PARAMS, iter(BATCHES), steps=60, loss="mse")
    assert jax.tree.structure(small) == jax.tree.structure(start)
    np.testing.assert_array_equal(small["w"].codes, start["w"].codes)
    assert error(scanned, SPEC, small, PARAMS, NEW) < 0.9 * error(scanned, SPEC, start, PARAMS, NEW)


@pytest.mark.slow
def test_training_that_goes_astray_returns_the_start():
    start = nearest(SPEC)
    assert_same(jq.distill(scanned, SPEC, PARAMS, BATCHES, steps=5, start=start, rate=1e4), start)


@pytest.mark.slow
def test_codes_are_trained_where_scales_are_powers_of_two():
    start = nearest("mxfp4")
    small = jq.distill(scanned, "mxfp4", PARAMS, BATCHES, steps=60, start=start)
    assert small["w"].nbytes == start["w"].nbytes
    errors = [error(scanned, "mxfp4", tree, PARAMS, NEW) for tree in (small, start)]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dynamic", "minmax"])
def test_balances_are_trained_unless_static_scales_depend_on_them(method):
    plan = jq.calibrate(scanned, "w=mxfp4,a=int8+smooth", PARAMS, BATCHES, method=method)
    start = nearest(plan)
    small = jq.distill(scanned, plan, PARAMS, BATCHES, steps=40, start=start, loss="mse")
    same = [
        np.array_equal(*(getattr(t["w"], n) for t in (small, start))) for n in ("balance", "codes")
    ]
    assert same == [method != "dynamic", method == "dynamic"]
    assert error(scanned, plan, small, PARAMS, NEW) < error(scanned, plan, start, PARAMS, NEW)


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, monkeypatch):
    def run(steps=10, **options):
        return jq.distill(scanned, SPEC, PARAMS, BATCHES, steps=steps, start=start, **options)

    def interrupted(self, *args):
        calls.append(1)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return whole(self, *args)

    start, file, calls, whole = nearest(SPEC), tmp_path / "state", [], Student.gradients
    expected = run()
    assert not np.array_equal(expected["w"].scale, start["w"].scale)
    monkeypatch.setattr(Student, "gradients", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=file)
    assert_same(run(checkpoint=file), expected)
    assert len(calls) == 6 + (10 - 4), "it goes on from the last check, after step 4"
    with pytest.raises(ValueError, match="no checkpoint of this call"):
        run(steps=11, checkpoint=file)


@pytest.mark.slow
def test_gradients_by_layers_are_those_of_the_whole_and_keep_few_layers(monkeypatch):
    params = stack(16)
    q = jq.quantize_weights(scanned, SPEC, params, NEW)["w"]
    levels = q.unpacked().swapaxes(1, 2)

    def loss(logs):
        w = levels * (q.scale * jnp.exp(logs)).swapaxes(1, 2)
        return jnp.square(scanned({"w": w}, NEW) - scanned(params, NEW)).mean()

    def watched(self, *args):
        alive.append(sum(x.shape == NEW.shape for x in jax.live_arrays()))
        return backward(self, *args)

    alive, backward = [], gradients.Gradient._backward
    monkeypatch.setattr(gradients.Gradient, "_backward", watched)
    before = sum(x.shape == NEW.shape for x in jax.live_arrays())
    student = Student(Model.of(scanned, SPEC), params, {"w": q}, [(NEW,)], "mse", None)
    found = np.stack([own["scale"] for own in student.gradients(student.latents, 0)])
    expected = jax.jit(jax.grad(loss))(jnp.zeros_like(q.scale))
    # Each entry sums 128 rows, after 16 layers of float32 sums of 32 terms.
    np.testing.assert_allclose(found, expected, atol=(128 + 16 * 32) * 2.0**-23 * abs(found).max())
    # One for each halving, and the target, a cotangent and the layer's input.
    assert max(alive) - before <= np.log2(16) + 3


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nl4", "u3/16:offset(f16):permuted"])
def test_training_sees_the_values_that_are_stored(format):
    w = normal(4, 64)
    start, latents = adjustments.begin(jq.quantize(w, format), w, True, True)
    latents = {name: x + 0.1 * normal(*x.shape, seed=3) for name, x in latents.items()}
    changed = dataclasses.replace(start.q, **adjustments.changes(start, latents))
    assert changed.nbytes == start.q.nbytes and (changed.codes != start.q.codes).any()
    values = jax.jit(adjustments.values)(start, latents)
    np.testing.assert_allclose(values, changed.dequantize(), atol=2.0**-22 * np.abs(w).max())


@pytest.mark.slow
def test_the_result_is_sharded_as_the_parameters_are():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))

    def model(p, x):
        return jnp.tanh(x @ p["w"])

    params = {"w": PARAMS["w"][0]}
    with jax.set_mesh(mesh):
        sharded = jax.device_put(params, jax.P(None, "x"))
        start = jq.gptq(model, SPEC, sharded, BATCHES, sequential=True)
        small = jq.distill(model, SPEC, sharded, BATCHES, steps=20, start=start, rounding=True)
    for x in jax.tree.leaves(small):
        assert x.addressable_shards[0].data.shape[0] == len(x) // 2
    assert not np.array_equal(small["w"].scale, start["w"].scale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps must be a whole number"),
        ({"loss": "l1"}, "loss must be 'kl'"),
        ({"rate": 0}, "rate must be"),
        ({"start": PARAMS}, "start holds no QArray"),
        ({"start": stack(2)}, r"under 'w' it has \(2, 32, 32\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jq.distill(scanned, SPEC, PARAMS, BATCHES, **{"steps": 1} | options)
