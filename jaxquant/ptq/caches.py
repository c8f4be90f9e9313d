"""Calibrates static scales for quantized KV caches whose rows share a scale.

Such a scale cannot be fitted as entries arrive, since each would change the codes before it. A
cache with scales for each row keeps fitting them, which is more accurate in the same bytes.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax

from jaxquant.formats import Format
from jaxquant.formats.format import DATA_RULES
from jaxquant.formats.static import Static, grid_for_range
from jaxquant.plan import CACHE, SiteStatic
from jaxquant.ptq.ranges import Range, Summary, summarize
from jaxquant.ptq.running import send
from jaxquant.tracking.arguments import Argument


class Caches:
    """A `Keeping.leaving` callback that observes all batches. `histogram` is as in `summarize`."""

    def __init__(self, histogram: bool) -> None:
        self._histogram = histogram
        self._seen: dict[tuple[str, Format], Summary] = collections.defaultdict(Summary)

    def __call__(self, argument: Argument, floats: jax.Array) -> None:
        q = argument.leaf
        if q.format.row_local or q.given or floats.size == 0:
            return
        if q.format.scale.rule in DATA_RULES and not q.format.outer:
            raise ValueError(
                f"The cache {argument.key} is {q.format}, whose rule for scales cannot be "
                f"calibrated. Drop :{q.format.scale.rule}, or give each row a scale of its own."
            )
        seen = self._seen[CACHE + argument.key, q.format]
        send(lambda _, *summary: seen.add(*summary), (), *summarize(floats, None, self._histogram))

    def statics(self, choose: Callable[[Summary, Format], Range]) -> dict[str, Any]:
        """One grid for each cache that held more than zeros."""
        return {
            name: SiteStatic(Static(grid_for_range(format, *choose(seen, format))))
            for (name, format), seen in self._seen.items()
            if seen.absmax
        }
