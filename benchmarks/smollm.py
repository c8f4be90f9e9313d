"""SmolLM2-135M beside llama.cpp on the same cores: reading a prompt, and generating after it.

llama.cpp runs with and without flash attention, and each ratio is over the faster of the two. Its
cache is float16. KL is that of the prediction after the prompt from float32's, in nats.
"""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy_tasks import divergence
from benchmarks.comparison import backends, megabytes
from benchmarks.timing import Row, cores, installed, race
from examples.plans import read_plan
from examples.smollm import cached, chat, model

PEERS = {"int8": "Q8_0", chat.FOUR_BITS: "Q4_0"}
CACHES = ("float32", "bfloat16")
PROMPT, GENERATED = 256, 64
_TEXT = (
    "A matrix product spends most of its time moving numbers, so smaller numbers make it faster. "
    "The price is rounding, which a network survives better than one would expect. "
)


def _ours(writer: chat.Writer) -> list[list[int]]:
    return list(writer.write(0, PROMPT))


def _theirs(llama: Any) -> int:
    token = 0
    for position in range(PROMPT, PROMPT + GENERATED):
        token = int(llama.feed([token], position).argmax())
    return token


def _beside(spec: str, stacked: model.Params, prompt: np.ndarray, rounds: int) -> list[Row]:
    plan, params = read_plan(spec, chat.DENSE), cached.arrange(stacked)
    reading, writing, facts, peers = {}, {}, {}, []
    for dtype in CACHES:
        name, writer = (
            f"{spec}, {dtype} cache",
            chat.Writer(params, plan, PROMPT + GENERATED, dtype=dtype),
        )
        reading[name] = functools.partial(writer.read, prompt)
        writing[name] = functools.partial(_ours, writer)
        backend = backends(cached.step, plan, writer.params, prompt[:1], writer.cache, PROMPT)
        facts[name] = {"backend": backend, "weights MB": megabytes(writer.params)}

    if spec == "int8":
        writer = chat.Writer(params, None, PROMPT + GENERATED)
        reading["float32"] = functools.partial(writer.read, prompt)
        writing["float32"] = functools.partial(_ours, writer)
        facts["float32"] = {"weights MB": megabytes(params)}

    with contextlib.ExitStack() as stack:
        if installed("gguf", "llama_cpp"):
            from benchmarks.llama import Llama, write_gguf

            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
            write_gguf(path, stacked, PEERS[spec])
            for flash in (False, True):
                llama = Llama(path, PROMPT + GENERATED, cores(), flash)
                stack.callback(llama.close)
                peers.append(name := f"llama.cpp {PEERS[spec]}" + ", flash attention" * flash)
                reading[name] = functools.partial(llama.feed, prompt.tolist(), 0)
                writing[name] = functools.partial(_theirs, llama)
                facts[name] = {"weights MB": path.stat().st_size / 1e6}

        native = model.logits(stacked, prompt)[-1]
        for name, run in reading.items():
            facts[name]["KL"] = float(divergence(run(), native))
        rows = []
        for work, runs, count in (("reading", reading, PROMPT), ("generating", writing, GENERATED)):
            times = race(runs, rounds)
            best = min((times[name] for name in peers), key=lambda t: t.median, default=None)
            for name, time in times.items():
                row = {"work": f"{work} {count} tokens", "candidate": name}
                row |= {"tokens/s": count / time.median, "spread": time.spread}
                row |= {"over llama.cpp": time.speedup_over(best)} if best else {}
                rows.append(row | facts[name])
    return rows


def measure(rounds: int) -> list[Row]:
    stacked, tokenizer = model.load()
    prompt = np.resize(np.array(tokenizer.encode(_TEXT).ids, np.int32), PROMPT)
    return [row for spec in PEERS for row in _beside(spec, stacked, prompt, rounds)]
