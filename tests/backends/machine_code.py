"""Compiles the few-row kernel for a stand-in GPU, and reads its machine code.

    python -m tests.backends.machine_code H100 "w=q4_0 16 8192 28672"

Each product is a spec, M, K and N. It needs `nvdisasm`, and an environment that `.ci/kernels` has
built. Mosaic GPU compiles for one architecture in a process, so each GPU takes a process.
"""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from unittest import mock

import jaxquant as jq
from tests.backends import offline
from tests.backends.programs import arguments, dense


def _tool(name):
    """One of NVIDIA's programs, from this environment's packages or else from the path."""
    return next(Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/bin/{name}"), name)


def _run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True)


def measure(gpu, spec, m, k, n):
    """What the program launches and copies, and the kernel's registers, spills and inner loop."""
    from jaxquant.backends.pallas.gemv import call

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
        offline.present(offline.GPUS[gpu][1]),
        mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: offline.GPUS[gpu][1]),
        mock.patch.object(call, "run", wraps=call.run) as run,
    ):
        model = jq.with_precision(spec, backend="pallas")(dense)
        program = offline.compile_for(offline.gpu_devices(gpu)[0], model, *arguments(spec, m, k, n))
        [ptx], [log] = (list(Path(folder).glob(name)) for name in ("*.ptx", "*.ptxas"))
        target, report = re.search(r"\.target (\w+)", ptx.read_text())[1], log.read_text()
        _run(_tool("ptxas"), "-arch", target, ptx, "-o", f"{folder}/cubin")
        code = _run(_tool("nvdisasm"), "-c", f"{folder}/cubin").stdout
    # From the last label before the first product to the last branch back to it.
    before, _, after = code.partition("HMMA")
    label = re.findall(r"^(\.L_\w+):", before, re.MULTILINE)[-1]
    loop = before.rpartition(f"{label}:")[2] + after[: after.rindex(f"`({label})")]
    config = run.call_args.args[0]
    return {
        "target": target,
        "launches": len(re.findall(r" (?:fusion|custom-call|copy)\(", program.as_text())),
        "temporary bytes": program.memory_analysis().temp_size_in_bytes,
        "registers": int(re.search(r"Used (\d+) registers", report)[1]),
        "spilled bytes": max(map(int, re.findall(r"(\d+) bytes spill", report))),
        "instructions for 16×16": len(re.findall(r"/\*[0-9a-f]{4,}\*/", loop))
        / (config.tiles.height * config.tiles.lines * config.span / 4),
    }


if __name__ == "__main__":
    for product in sys.argv[2:]:
        spec, *sizes = product.split()
        print(json.dumps(measure(sys.argv[1], spec, *map(int, sizes)), ensure_ascii=False))
