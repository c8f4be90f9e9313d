"""Compares every kernel with XLA on this device, and times both."""

import argparse

import jax
import numpy as np

from jaxquant.backends import Dispatcher, Target
from jaxquant.backends.workloads import Workload, workloads
from jaxquant.timing import race

_SIZE, _INTERPRETED_SIZE = 4096, 128
# Calls are timed in bursts, so that dispatch overlaps with work.
_BURST = 10


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) == 0 or int(text) % 128:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive multiple of 128")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interpret",
        choices=("gpu", "tpu"),
        help="simulate this device's kernels on the host, which gives no speed",
    )
    parser.add_argument(
        "--size",
        type=_size,
        help=f"the side of the matrices (default {_SIZE}, or {_INTERPRETED_SIZE} if interpreting)",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="check names that contain TEXT")


def run(args: argparse.Namespace) -> int:
    """Returns 0 if all kernels agree with XLA, 1 if any does not, and 2 if none could be run."""
    device = jax.local_devices()[0]
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    target = Target(platform, device.device_kind)
    choice = f"interpret:{args.interpret}" if args.interpret else "pallas"
    obstacle = Dispatcher(choice, target).obstacle
    if obstacle is not None:
        print(f"No kernel was checked: {obstacle}. jaxquant uses XLA on this device.")
        if not args.interpret:
            print(
                "To check the kernels' logic on the host, add --interpret gpu or --interpret tpu."
            )
        return 2

    size = args.size or (_INTERPRETED_SIZE if args.interpret else _SIZE)
    # The last tile of rows and of columns is ragged.
    everything = list(workloads(size - 8, size - 24, size, "tpu" not in (args.interpret, platform)))
    chosen = [work for work in everything if args.only.lower() in work.name.lower()]
    if not chosen:
        print(f"No name contains {args.only!r}. They are: {'; '.join(w.name for w in everything)}.")
        return 2
    where = f"the {args.interpret.upper()} interpreter" if args.interpret else device.device_kind
    print(f"Kernels on {where} against XLA, at a size of about {size}, jax {jax.__version__}")
    failures = 0
    for work in chosen:
        try:
            with jax.enable_x64(True):
                agrees, remark = _check(work, choice, target)
        except Exception as error:  # One kernel that cannot run must not hide the others.
            agrees, remark = False, f"{type(error).__name__}: {error}"
        failures += not agrees
        print(f"{'ok' if agrees else 'FAILED':7}{work.name:34}{remark}", flush=True)
    print(f"{len(chosen) - failures} of {len(chosen)} kernels agree with XLA.")
    if failures:
        print('Use backend="xla" on this device, and please report the lines above.')
    return int(failures > 0)


def _check(work: Workload, choice: str, target: Target) -> tuple[bool, str]:
    rng = np.random.default_rng(0)
    arrays = jax.device_put([x.draw(rng) for x in work.inputs])
    backend = Dispatcher(choice, target)
    kernel, reference = jax.jit(work.on(backend)), jax.jit(work.on(Dispatcher("xla", target)))
    results = [jax.tree.leaves(jax.device_get(f(*arrays))) for f in (kernel, reference)]
    if work.call not in backend.used:
        return False, "no kernel takes this size"
    wrong = sum(_count_wrong(a, b, *work.tolerance) for a, b in zip(*results, strict=True))
    if wrong:
        return False, f"{wrong} entries differ"
    remark = "within rounding" if any(work.tolerance) else "same bits"
    if choice != "pallas":
        return True, remark
    bursts = {
        "ours": lambda: [kernel(*arrays) for _ in range(_BURST)],
        "theirs": lambda: [reference(*arrays) for _ in range(_BURST)],
    }
    ours, theirs = (timing.median / _BURST for timing in race(bursts, rounds=5).values())
    if work.products:
        rate = f"{work.products * work.contraction.flops / ours / 1e12:7.1f} TOP/s"
    else:
        rate = f"{sum(x.nbytes for x in (*arrays, *results[0])) / ours / 1e9:7.0f} GB/s "
    return True, f"{remark:16}{ours * 1e3:8.3f} ms {rate} {theirs / ours:6.2f} times XLA's speed"


def _count_wrong(got: np.ndarray, expected: np.ndarray, of_each: float, of_largest: float) -> int:
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    allowed = of_each * np.abs(expected) + of_largest * np.abs(expected).max()
    return int(np.count_nonzero(~(np.abs(got - expected) <= allowed)))
