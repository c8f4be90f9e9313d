"""What SmolLM2 loses in llama.cpp's own files, measured as `benchmarks.recipes` measures ours.

python -m benchmarks.llama_files smollm IQ4_XS Q4_0 --calibration valid.txt --test test.txt

`llama-imatrix` and `llama-quantize` must be on the PATH. The importance matrix comes from the
windows that our recipes are calibrated on. Only the layers' weights are taken from each file, and
they are multiplied as floats, so neither a rounded embedding nor rounded activations count.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.accuracy_tasks import Task, parser_for, task_for
from examples.smollm import export, files, model

# The types that give SmolLM2's layers about four and a half bits.
PUBLISHED = ("Q3_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q3_K_M", "Q4_K_S")


def _run(program: str, *arguments: object) -> None:
    if not shutil.which(f"llama-{program}"):
        raise ValueError(f"llama-{program} is not on the PATH. Install llama.cpp.")
    command = [f"llama-{program}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise ValueError(f"llama-{program} failed:\n{result.stderr[-1000:]}")


def _layers(path: Path, depth: int) -> tuple[model.Params, float]:
    """The stacked layers, decoded by llama.cpp's own package, and their matrices' mean bits."""
    import gguf

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    dense = [t for name, t in tensors.items() if name.startswith("blk.") and len(t.shape) == 2]

    def read(name: str) -> np.ndarray:
        return gguf.dequantize(tensors[name].data, tensors[name].tensor_type)

    layers = [files.gguf_layer(read, i) for i in range(depth)]
    bits = 8 * sum(t.n_bytes for t in dense) / sum(t.n_elements for t in dense)
    return jax.tree.map(lambda *each: jnp.asarray(np.stack(each)), *layers), bits


def measure(task: Task, kinds: Sequence[str]) -> Iterator[timing.Row]:
    natives = [task.logits(task.params, x) for x in task.test]
    windows = np.concatenate(task.batches)
    with tempfile.TemporaryDirectory() as scratch:
        names = "floats.gguf", "text.txt", "importance.gguf", "small.gguf"
        floats, text, importance, small = (Path(scratch, name) for name in names)
        export.write(floats, task.params)
        text.write_text(model.load()[1].decode(windows.ravel().tolist()), encoding="utf-8")
        _run("imatrix", "-m", floats, "-f", text, "-o", importance, "-c", windows.shape[1])
        for kind in kinds:
            _run("quantize", "--imatrix", importance, floats, small, kind)
            layers, bits = _layers(small, len(task.params["layers"]["q_proj"]))
            outputs = (task.logits(task.params | {"layers": layers}, x) for x in task.test)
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
