"""What SmolLM2 loses in llama.cpp's own files, measured as `benchmarks.recipes` measures ours.

python -m benchmarks.llama_files smollm IQ4_XS Q4_0 --calibration valid.txt --test test.txt

`llama-imatrix` and `llama-quantize` must be on the PATH. The importance matrix comes from the
windows that our recipes are calibrated on. Only the layers' weights are taken from each file, and
they are multiplied as floats, so neither a rounded embedding nor rounded activations count.
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks import timing
from benchmarks.accuracy_tasks import SMOLLM, Task, parser_for, task_for
from benchmarks.served import importance, llama
from jaxquant.models import llama_cpp
from jaxquant.models.config import Config
from jaxquant.models.source import Source

# The types that give SmolLM2's layers about four and a half bits.
PUBLISHED = ("Q3_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q3_K_M", "Q4_K_S")


def _layers(path: Path, config: Config) -> tuple[dict[str, jax.Array], float]:
    """The layers' matrices, decoded by llama.cpp's own package, and their mean bits."""
    import gguf

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    dense = {name: tensors[own] for name, own in llama_cpp.names(config).items() if "_proj" in name}
    layers = {
        name: llama_cpp.reordered(config, name, gguf.dequantize(t.data, t.tensor_type), back=True)
        for name, t in dense.items()
    }
    bits = 8 * sum(t.n_bytes for t in dense.values()) / sum(t.n_elements for t in dense.values())
    return jax.device_put(layers), bits


def measure(task: Task, kinds: Sequence[str]) -> Iterator[timing.Row]:
    natives, config = [task.logits(task.params, x) for x in task.test], Source(SMOLLM).config
    with tempfile.TemporaryDirectory() as scratch:
        floats, matrix = importance(Path(scratch), np.concatenate(task.batches))
        for kind in kinds:
            llama("quantize", "--imatrix", matrix, floats, small := Path(scratch, "q.gguf"), kind)
            layers, bits = _layers(small, config)
            outputs = (task.logits(task.params | layers, x) for x in task.test)
            scores = task.score(outputs, natives)
            yield {"recipe": kind, "bits": f"{bits:.3f}", **scores}


def main() -> None:
    parser = parser_for("python -m benchmarks.llama_files", __doc__, windows=16)
    parser.add_argument("kinds", nargs="+", help="types that llama-quantize knows")
    args = parser.parse_args()
    if args.model != "smollm":
        parser.error("only smollm can be written for llama.cpp")
    timing.publish(list(measure(task_for(parser, args), args.kinds)), args.json)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as problem:
        sys.exit(f"error: {problem}")
