"""Compares every kernel with NumPy's product on this device, and times it."""

import argparse
import functools
import itertools

import jax

from jaxquant.backends import select
from jaxquant.backends.devices import default_target
from jaxquant.backends.tuning.cases import Case, catalogue, usual_size
from jaxquant.backends.tuning.trials import Trial, outcome

_INTERPRETED_SIZE = 128
_SPEED = "{ms:8.3f} ms {xla:6.2f} times XLA's speed"


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) == 0 or int(text) % 128:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive multiple of 128")
    return int(text)


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `check` and `tune` share."""
    parser.add_argument("--size", type=_size, help="the side of the matrices")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="cases with these words in their name"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interpret",
        choices=select.SIMULATED,
        help="simulate this device's kernels on the host, which gives no speed",
    )
    add_case_arguments(parser)


def matching(cases: list[tuple[Case, bool]], text: str) -> list[tuple[Case, bool]]:
    """The cases that `--only` asks for."""
    chosen = [pair for pair in cases if f" {text.lower()}" in f" {pair[0].family}"]
    if not chosen:
        names = "; ".join(case.family for case, _ in cases)
        raise ValueError(f"No name has words that begin {text!r}. They are: {names}.")
    return chosen


def run(args: argparse.Namespace) -> int:
    """Returns 0 if all kernels are right, 1 if any is not, and 2 if none could be run."""
    target = default_target()
    backends = select.candidates(
        f"interpret:{args.interpret}" if args.interpret else "auto", target
    )
    size = args.size or (_INTERPRETED_SIZE if args.interpret else usual_size(target) // 2)
    try:
        chosen = matching(list(catalogue(size, target)), args.only)
    except ValueError as error:
        print(error)
        return 2
    where = f"the {args.interpret.upper()} interpreter" if args.interpret else target.device_kind
    print(f"Kernels on {where}, at a size of about {size}, jax {jax.__version__}")
    faults, reason = [], f"there are no kernels for {target.platform}"
    for backend, (case, _) in itertools.product(backends, chosen):
        trial = functools.partial(Trial, case.ragged(), target, timed=not args.interpret)
        result = outcome(trial, backend)
        if "declined" in result:
            reason = result["declined"]
            continue
        faults.append(fault := result.get("fault"))
        remark = _SPEED.format(**result) if "ms" in result else fault
        print(f"{'FAILED' if fault else 'ok':7}{case.family:58}{remark or ''}".rstrip(), flush=True)
    if not faults:
        print(f"No kernel was checked: {reason}. jaxquant uses XLA on this device.")
        if not args.interpret:
            print("To check an accelerator's kernels on the host, add --interpret.")
        return 2
    print(f"{faults.count(None)} of {len(faults)} kernels agree with the host.")
    if any(faults):
        print('Use backend="xla" on this device, and please report the lines above.')
    return int(any(faults))
