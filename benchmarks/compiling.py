"""How long GPT-2 takes to trace, lower and compile in int8, beside native.

Each sample is a fresh process, so that no cache of JAX's, XLA's or ours helps. Only shapes are
needed, so nothing is downloaded.
"""

import itertools
import json
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from benchmarks.timing import Row, Timing, spread
from examples.gpt2 import model

_WIDTH, _WORDS, _CONTEXT, _TOKENS = 768, 50257, 1024, 512
_CANDIDATES = ("native", "int8", "int8, prepared", "int8 on xla")


def _shapes(depth: int) -> model.Params:
    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def layer(*shape: int) -> dict[str, Any]:
        return {"weight": floats(*shape), "bias": floats(shape[-1])}

    block = {
        "ln_1": layer(_WIDTH),
        "ln_2": layer(_WIDTH),
        "attn": {"c_attn": layer(_WIDTH, 3 * _WIDTH), "c_proj": layer(_WIDTH, _WIDTH)},
        "mlp": {"c_fc": layer(_WIDTH, 4 * _WIDTH), "c_proj": layer(4 * _WIDTH, _WIDTH)},
    }
    tables = {"wte": floats(_WORDS, _WIDTH), "wpe": floats(_CONTEXT, _WIDTH)}
    return {"h": [block] * depth, "ln_f": layer(_WIDTH), **tables}


def stages(candidate: str, depth: int) -> list[float]:
    """The seconds of tracing, lowering and compiling, in this process."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(jnp.negative)(1.0)  # XLA starts once for any program.
    params, tokens = _shapes(depth), jax.ShapeDtypeStruct((_TOKENS,), jnp.int32)
    plan, function = jq.Plan("int8", backend="xla" if "xla" in candidate else "auto"), model.logits
    if "prepared" in candidate:
        params = jax.eval_shape(lambda p: jq.quantize_weights(function, plan, p, tokens), params)
        jax.clear_caches()
    marks = [time.perf_counter()]
    if candidate != "native":
        function = jq.with_precision(plan)(function)
    traced = function.trace(params, tokens)
    marks.append(time.perf_counter())
    lowered = traced.lower()
    marks.append(time.perf_counter())
    lowered.compile()
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()  # The CPU kernels are compiled beside XLA, and may finish after it.
    marks.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(marks)]


def measure(rounds: int, depth: int = 12) -> list[Row]:
    def sample(candidate: str) -> list[float]:
        command = [sys.executable, "-m", __name__, candidate, str(depth)]
        return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))

    turns = [{name: sample(name) for name in _CANDIDATES} for _ in range(rounds)]
    totals = {name: Timing(tuple(sum(turn[name]) for turn in turns)) for name in _CANDIDATES}
    rows = []
    for name, total in totals.items():
        row = {"work": f"GPT-2 of {depth} layers, {_TOKENS} tokens", "candidate": name}
        row |= {"s": total.median, "spread": spread(total)}
        row["times native"] = totals["native"].speedup_over(total)
        for i, stage in enumerate(("tracing", "lowering", "compiling")):
            row[f"{stage} s"] = Timing(tuple(turn[name][i] for turn in turns)).median
        rows.append(row)
    return rows


if __name__ == "__main__":
    print(json.dumps(stages(sys.argv[1], int(sys.argv[2]))))
