"""What a quantized cache costs SmolLM2.

KL is that of each prediction from float32's, in nats, over the first 512 tokens of a text.
"""

import functools
from pathlib import Path

import jaxquant as jq
from benchmarks.accuracy_tasks import divergence
from benchmarks.serving import CACHES
from benchmarks.timing import Row
from examples.gpt2.measure import read_windows
from examples.smollm import chat
from jaxquant.models import decoder, source

_TOKENS = 512


def measure(text: Path) -> list[Row]:
    config, params, tokenizer = source.load(chat.REPOSITORY)
    (window,) = read_windows(text, tokenizer, _TOKENS, 1)
    run = jq.with_precision("native")(functools.partial(decoder.forward, config))
    (native, floats), rows = run(params, window), list[Row]()
    for format in CACHES:
        cache = chat.empty_cache(config, _TOKENS, format)
        kl = float(divergence(run(params, window, cache)[0], native))
        share = {"share of float32's bytes": jq.sizes(cache).nbytes / jq.sizes(floats).nbytes}
        rows.append({"model": "SmolLM2", "rounded": f"the cache, to {format}", "KL": kl} | share)
    return rows
