"""One model's validation loss in each precision. The last tenth of the text is held out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jaxquant as jq
from examples.training.loop import Setting, train, validate
from examples.training.recipes import RECIPES

_NATIVE, _FOUR_BITS = jq.Plan("native"), jq.Plan({":layers/*": "int4"})


class Run(NamedTuple):
    """What a model is trained in, after what share of its steps in float32, and validated in."""

    trained: jq.Plan
    validated: jq.Plan
    float_share: float = 0


def _in_dense_layers(plan: jq.Plan) -> Run:
    """As the recipes are published, attention and the head stay in floats."""
    dense = plan.replace(rules={":layers/*": plan.precision_at("")})
    return Run(dense, dense.replace(backward=None))


RUNS = {
    "float32": Run(_NATIVE, _NATIVE),
    "int8, forward and backward": Run(jq.Plan("int8", backward="int8"), jq.Plan("int8")),
    **{name: _in_dense_layers(plan) for name, plan in RECIPES.items()},
    "int4 dense layers, rounded afterwards": Run(_NATIVE, _FOUR_BITS),
    "int4 dense layers, trained so": Run(_FOUR_BITS, _FOUR_BITS),
    "int4 dense layers, trained so from halfway": Run(_FOUR_BITS, _FOUR_BITS, 0.5),
}


def _losses(text: bytes, setting: Setting) -> list[float]:
    cut, models, losses = len(text) * 9 // 10, {}, []
    for plan, validated, share in RUNS.values():
        if (plan, share) not in models:
            models[plan, share] = train(plan, text[:cut], setting, float_share=share)[0]
        losses.append(validate(validated, models[plan, share], text[cut:], setting))
    return losses


def measure(text: bytes, seeds: Iterable[int], steps: int = Setting.steps) -> list[dict[str, Any]]:
    """A row for each seed and run, with its relative change from float32."""
    rows = []
    for seed in seeds:
        losses = _losses(text, Setting(steps=steps, seed=seed))
        rows += [
            {"precision": name, "seed": seed, "nats per byte": loss, "change": loss / losses[0] - 1}
            for name, loss in zip(RUNS, losses, strict=True)
        ]
    return rows
