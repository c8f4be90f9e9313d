"""Runs drawn cases on their backends, and compares them with the oracle.

    python -m tests.backends.differential --seconds 3600 --seed 1

It prints each case, and goes on after one that fails. `check(Case(...))` replays that one, or
`attention.check(Attention(...))`.
"""

import argparse
import collections
import contextlib
import itertools
import os
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant.backends import Target
from jaxquant.backends.base import Declined
from jaxquant.backends.common.int8_form import fp8_type, runs_as_int8
from jaxquant.backends.devices import default_target
from jaxquant.backends.pallas import Gpu, Tpu
from jaxquant.replace.primitive import lowering
from tests import device
from tests.backends import attention, drawing, oracle
from tests.backends.cpu import hosts
from tests.backends.operations import operation_of

# XLA's programs for these devices are run on this CPU.
TARGETS = {
    "a100": Target("cuda", "NVIDIA A100-SXM4-80GB"),
    "b200": Target("cuda", "NVIDIA B200"),
    "mi300": Target("rocm", "AMD Instinct MI300X"),
    "tpu": Target("tpu", "TPU v4"),
    "gpus": Target("cuda", "NVIDIA L4", partitioned=True),
    "cpus": Target("cpu", partitioned=True),
}
# The entries of an `exact` product that are summed as fractions.
_EXACT_ENTRIES = 24


def kernels_of(target):
    """The kinds of kernel that an accelerator has."""
    if target.platform == "tpu":
        return [] if isinstance(Tpu().kernels(target), Declined) else ["pallas:tpu"]
    hopper = not isinstance(Gpu().kernels(target), Declined)
    return ["pallas:gemv"] * (not Gpu().unavailable(target)) + ["pallas:gpu"] * hopper


def backends():
    """Those that can run on the default device."""
    if jax.default_backend() != "cpu":
        return ["auto", "xla", *kernels_of(default_target())]
    interpreters = ["interpret:tpu"]
    interpreters += ["interpret:gpu", "emulate:gpu"] * (jax.__version_info__ >= (0, 11, 2))
    kernels = [f"cpu:{name}" for name in hosts.instruction_sets()]
    return ["auto", "xla", *(f"xla:{name}" for name in TARGETS), *kernels, *interpreters]


@contextlib.contextmanager
def _choice(backend):
    """Yields a plan's `backend`. Any but "auto" and "xla" raises if it declines a product."""
    family, _, kind = backend.partition(":")
    with contextlib.ExitStack() as stack:
        if family == "cpu" and kind:
            stack.enter_context(hosts.running_on(kind))
        if family == "xla" and kind:
            forced = mock.patch.object(lowering, "lowering_target", lambda *_: TARGETS[kind])
            stack.enter_context(forced)
        if family == "emulate":
            from tests.backends import emulator  # It imports Mosaic GPU, which takes a while.

            stack.enter_context(emulator.emulating())
        yield {"interpret": backend, "emulate": "pallas"}.get(family, family)


def _span(case):
    """The type whose range the data has. Only sums of whole rows of integers are float64."""
    if case.dtype != "float64" or not case.formats:
        return case.dtype
    names = [part.partition("=")[2] for part in case.spec.split(",")]
    return "float64" if len(names) == 2 and {*names} <= {*drawing.ROWS[:-1]} else "float32"


def _assert_exact(operation, result, w, x):
    shape = len(w), x.shape[1], w.shape[1]
    places = operation.place(np.arange(np.prod(shape)).reshape(shape)).ravel()
    for i in np.random.default_rng(0).permutation(len(places))[:_EXACT_ENTRIES]:
        b, row, column = np.unravel_index(places[i], shape)
        expected, got = oracle.exact_sum(x[b % len(x), row], w[b, column]), result.ravel()[i]
        assert complex(got) == expected, f"entry {i} is {got}, and not {expected}"


def _assert_right(case, operation, result, prepared, *arrays):
    w, x = operation.matrices(*arrays)
    assert result.dtype == w.dtype
    if case.spec == "exact":
        return _assert_exact(operation, result, w, x)
    own, other = case.formats or (None, None)
    # Each expert is an operand by itself, and on the fly is lifted alone.
    experts = np.split(w, len(w) if case.operation == "ragged" and own and not prepared else 1)
    parts = [oracle.rounded(expert, own, prepared) for expert in experts]
    if len(parts) > 1:
        parts = [
            oracle.Operand(
                *map(np.concatenate, zip(*(np.broadcast_arrays(*p) for p in parts), strict=True))
            )
        ]
    w, x = parts[0], oracle.rounded(x, other)
    if case.formats:
        accelerator = case.backend.startswith(("xla:", "interpret", "emulate"))
        accelerator = (accelerator and case.backend != "xla:cpus") or jax.default_backend() != "cpu"
        unit = 2.0**-53 if _span(case) == "float64" else 2.0**-24
        if jax.default_backend() == "gpu" and all(f and fp8_type(f) for f in case.formats):
            # Tensor cores keep about 14 bits of a sum of fp8 products, for up to 8 steps at a time.
            unit = unit if all(map(runs_as_int8, case.formats)) else 2.0**-13
        expected = oracle.product(x, w, case.dtype, unit, accelerator)
    else:
        unit = float(jnp.finfo(case.dtype).eps)
        expected = oracle.product(x, w, case.dtype, unit, scaled=False)
    exact, bound, overflows = map(operation.place, expected)
    assert result.shape == exact.shape
    errors = oracle.errors(result, exact, bound, overflows)
    worst = np.unravel_index(errors.argmax(), errors.shape)
    assert errors[worst] <= 1, (
        f"{(errors > 1).sum()} of {errors.size} entries are wrong: {tuple(map(int, worst))} is "
        f"{result[worst]}, and not {exact[worst]!s} ± {bound[worst]!s}"
    )


def check(case, given=None):
    """Compiles a case once, and runs it on each kind of data, or on the `given` w and x."""
    wide = jnp.finfo(case.dtype).bits == 64
    with _choice(case.backend) as backend, jax.enable_x64(wide), np.errstate(all="ignore"):
        plan = jq.Plan(case.spec, backend=backend, weights=0)
        if case.operation in ("dx", "dw") and case.formats:
            plan = jq.Plan("int8", backward=case.spec, backend=backend, weights=0)
        operation, model = operation_of(case, jq.with_precision(plan))
        model = jax.jit(model)
        # Under `jit`, a weight that its format cannot hold gives NaN, and no error.
        prepare = jax.jit(lambda w, x: jq.quantize_weights(operation.fn, plan, w, x))
        rng, failures = np.random.default_rng(case.seed), []
        rounds = 1 if case.backend.startswith("interpret") else 3
        for exponents in ["given"] if given else drawing.EXPONENTS * rounds:
            w, x = given or drawing.data(rng, operation.shapes, case.dtype, exponents, _span(case))
            own = prepare(w, x) if case.prepared else w
            result = np.asarray(model(own, x))
            try:
                _assert_right(case, operation, result, isinstance(own, jq.QArray), w, x)
            except AssertionError as error:
                failures.append(f"exponents {exponents}: {error}")
        assert not failures, "\n".join(failures)


def _cpu_seconds():
    """An emulator's count too."""
    return sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3600, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", action="store_true", help="on the default GPU or TPU")
    # An interpreter's callback runs programs of its own, and eight devices leave it threads.
    device.configure(parser.parse_known_args()[0].device)
    parser.add_argument("--backends", nargs="+", default=backends(), choices=backends())
    options = parser.parse_args()
    families = collections.defaultdict(list)
    for name in options.backends:
        families["device" if name.startswith("xla:") else name.partition(":")[0]].append(name)
    # The CPU's kernels and XLA are what most users run.
    turns = [*families, *(name for name in ("cpu", "cpu", "xla") if name in families)]
    rng, counts = np.random.default_rng(options.seed), collections.defaultdict(collections.Counter)
    for index in itertools.count(1):
        backend = drawing.pick(rng, families[drawing.pick(rng, turns)])
        case = drawing.draw(int(rng.integers(2**31)), backend)
        attends = backend.startswith("cpu:") and rng.random() < 0.25
        if attends:
            case = attention.draw(case.seed, backend.removeprefix("cpu:"))
        print(f"{_cpu_seconds():.0f} s {case}", flush=True)
        try:
            (attention.check if attends else check)(case)
            counts[backend]["passed"] += 1
        except Exception as error:
            print(f"FAILED {case}\n{type(error).__name__}: {str(error)[:1200]}", flush=True)
            counts[backend]["failed"] += 1
        if _cpu_seconds() >= options.seconds:
            break
        if index % 100 == 0:
            jax.clear_caches()
    for backend, count in sorted(counts.items()):
        print(f"{backend}: {count['passed']} passed, {count['failed']} failed")
    print(f"{_cpu_seconds():.0f} seconds of CPU")
    return any(count["failed"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
