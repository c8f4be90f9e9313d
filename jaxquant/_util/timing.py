"""Timing in which candidates take turns, so that a machine's noise falls on all alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping

import jax


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds per call, one sample for each round."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def speedup_over(self, other: "Timing") -> float:
        """The median, over rounds, of the other's time divided by this one's."""
        return statistics.median(b / a for a, b in zip(self.samples, other.samples, strict=True))


def race(
    candidates: Mapping[str, Callable[[], object]], rounds: int = 7, min_seconds: float = 0.02
) -> dict[str, Timing]:
    """Times each candidate once a round, after warming it up.

    A quick candidate is repeated until its sample lasts about `min_seconds`.
    """

    def sample(run: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(run())
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, run in candidates.items():
        sample(run, 1)
        repeats[name] = max(1, int(min_seconds / sample(run, 1)))
    turns = [{n: sample(run, repeats[n]) for n, run in candidates.items()} for _ in range(rounds)]
    return {name: Timing(tuple(turn[name] for turn in turns)) for name in candidates}
