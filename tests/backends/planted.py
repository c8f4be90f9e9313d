"""Backends with planted faults. `tune`'s child process imports them, so they have a module."""

import dataclasses
import os
import signal
import time

import jax

from jaxquant.backends.base import Declined, Kernel
from jaxquant.backends.xla import Xla


def _slowly(x):
    time.sleep(0.2)
    return x


@dataclasses.dataclass(frozen=True)
class Planted:
    """XLA's int8 product, but for what its name says: "sound", "wrong", "raises", "hangs", ...

    "tunable" is slow with no tiles, and wrong with the tiles (1,).
    """

    name: str
    tiles: tuple[int, ...] = ()

    def matmul(self, c, lhs, rhs, target):
        if str(lhs.format) != "int8" or lhs.format != rhs.format:
            return Declined("it takes only int8")
        xla = Xla().matmul(c, lhs, rhs, target)

        def run(lhs, rhs):
            fault = self.name
            if fault == "raises":
                raise RuntimeError("no such instruction")
            if fault == "hangs":
                time.sleep(3600)
            if fault == "crashes":
                os._exit(11)
            if fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            result = xla.run(lhs, rhs)
            if fault == "slow" or (fault == "tunable" and not self.tiles):
                result = jax.pure_callback(_slowly, jax.typeof(result), result)
            if fault == "blank":
                return 0 * result
            wrong = fault == "wrong" or self.tiles == (1,)
            return result.at[-1, -1].multiply(0.5) if wrong else result

        return Kernel(run)

    def quantizer(self, c, side, x, target):
        return Declined("it has no quantizer")

    def ozaki(self, c, config, target):
        return Declined("it has no passes")


class Tunable(Planted):
    def tilings(self, rows):
        return [(1,), (2,)]

    def tiled(self, tiles):
        return dataclasses.replace(self, tiles=tiles)
