"""A checkpoint's treatment of its layers' inputs as a `Plan`, and back."""

import collections
import glob
from collections.abc import Mapping, Sequence

from jaxquant.formats import Format, Grid
from jaxquant.formats.static import Static
from jaxquant.interchange.hf.weights import PackedWeight
from jaxquant.plan import Plan, SiteStatic


def pattern_for(name: str) -> str:
    """Matches the sites of a weight, whether its name is one key or a path through nested ones."""
    return "*[:/]" + glob.escape(name).replace(".", "[./]")


def _spec(activations: Format | None) -> str:
    return "w=stored" + (f",a={activations}" if activations else "")


def plan_of(weights: Sequence[PackedWeight]) -> Plan:
    """The commonest format takes one rule for all sites with a weight, which leaves attention."""
    counts = collections.Counter(weight.activations for weight in weights)
    usual = max(counts, key=counts.__getitem__, default=None)
    rules = {pattern_for(w.name): _spec(w.activations) for w in weights if w.activations != usual}
    rules["*:*" if usual else "*"] = _spec(usual)
    statics = {pattern_for(w.name): SiteStatic(Static(w.static)) for w in weights if w.static}
    return Plan(rules).with_statics(statics)


class InputScheme:
    """Looks up what a plan does to the inputs of weights, by their names in a checkpoint."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._sites: Mapping[str, str] = {
            site.rpartition(":")[2].replace("/", "."): site for site in plan.statics
        }
        self.unused = set(plan.statics)

    def of(self, name: str) -> tuple[Format | None, Grid | None]:
        site = self._sites.get(name, f":{name}")
        precision = self._plan.precision_at(site)
        if precision and (precision.smooth or precision.rotate):
            raise ValueError(
                "the plan smooths or rotates its inputs, which a checkpoint cannot record. Drop "
                "+smooth and +rotate."
            )
        key = site if site in self._plan.statics else pattern_for(name)
        self.unused.discard(key)
        entry = self._plan.statics.get(key)
        grid = entry and (entry.static.lhs or entry.static.rhs)
        format = precision and (precision.activations if precision.stored else precision.formats[1])
        return format, grid if format else None  # type: ignore[return-value]
