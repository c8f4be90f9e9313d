"""One training step of a transformer layer at width 1024: its time and its memory."""

import argparse
import functools

import jax
import numpy as np

import jaxquant as jq
from benchmarks.timing import Row, publish, race
from examples.training.loop import Setting, keyed_loss, make_step

_DENSE = ":layers/*"
_PLANS = {
    "float32": jq.Plan("native"),
    "int8 forward": jq.Plan({_DENSE: "int8"}),
    "int8 forward and backward": jq.Plan({_DENSE: "int8"}, backward="int8"),
    "the same, stochastic backward": jq.Plan({_DENSE: "int8"}, backward="int8+stochastic"),
}


def measure(width: int = 1024, rounds: int = 5) -> list[Row]:
    setting = Setting(width=width, depth=1, length=64, batch=32)
    params, optimizer = setting.init(), setting.optimizer()
    batch = setting.windows(bytes(range(256)), setting.batch, np.random.default_rng(0))
    args = (params, optimizer.init(params), batch, 0)
    steps = {
        name: make_step(plan, optimizer).lower(*args).compile() for name, plan in _PLANS.items()
    }
    times = race({name: functools.partial(step, *args) for name, step in steps.items()}, rounds)

    def residuals(plan: jq.Plan) -> float:
        loss = functools.partial(keyed_loss(plan), batch=batch, key=jax.random.key(0))
        saved = jax.eval_shape(lambda params: jax.vjp(loss, params)[1], params)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(saved)) / 1e6

    return [
        {
            "work": f"training step, width {width}",
            "candidate": name,
            "ms": times[name].median * 1e3,
            "spread": times[name].spread,
            "speed-up": times[name].speedup_over(times["float32"]),
            "residuals MB": residuals(plan),
            "workspace MB": steps[name].memory_analysis().temp_size_in_bytes / 1e6,
        }
        for name, plan in _PLANS.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--json", help="also write the figures to this file")
    args = parser.parse_args()
    publish(measure(args.width), args.json)
