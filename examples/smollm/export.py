"""Quantizes SmolLM2 with GPTQ, and writes it for llama.cpp or for transformers and vLLM.

python -m examples.smollm.export book.txt smollm.gguf --format q4_0
python -m examples.smollm.export book.txt smollm-w4a16 --format "int4/64:scale(bf16)"
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jaxquant as jq
from examples.smollm import files, model
from jaxquant._util.files import replacing_in

LENGTH = 256


def hub_file(name: str, repository: str = model.REPOSITORY) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def quantized(params: model.Params, format: str, tokens: Sequence[int]) -> model.Params:
    """The layers' matrices in a format, calibrated on windows of `tokens`."""
    if len(tokens) < LENGTH:
        raise ValueError(f"The text has {len(tokens)} tokens, and calibration needs {LENGTH}.")
    windows = np.int32(tokens[: len(tokens) // LENGTH * LENGTH]).reshape(-1, LENGTH)
    return jq.gptq(model.logits, {"*_proj": f"w={format}"}, params, [(w,) for w in windows])


def write(path: Path, params: model.Params, repository: str = model.REPOSITORY) -> None:
    """A GGUF file if `path` is named as one, and else a compressed-tensors folder."""
    if path.suffix == ".gguf":
        tokenizer = json.loads(hub_file("tokenizer.json", repository).read_bytes())
        settings = json.loads(hub_file("tokenizer_config.json", repository).read_bytes())
        metadata = files.gguf_metadata(params, tokenizer)
        if "chat_template" in settings:
            metadata["tokenizer.chat_template"] = settings["chat_template"]
        if isinstance(params["layers"]["q_proj"], jq.QArray):  # As llama.cpp treats this table.
            params = params | {"embed_tokens": jq.quantize(params["embed_tokens"], "q8_0")}
        jq.interchange.gguf.write(path, files.gguf_tensors(params), metadata)
        return
    config = json.loads(hub_file("config.json", repository).read_bytes())
    tokenizer_files = [hub_file(f"tokenizer{end}.json", repository) for end in ("", "_config")]
    tensors = files.hf_tensors(params)
    for name, x in tensors.items():  # They came as bfloat16, so this rounds nothing.
        tensors[name] = x if isinstance(x, jq.QArray) else np.asarray(x).astype("bfloat16")
    jq.interchange.hf.write(path, tensors, config)
    with replacing_in(path) as draft:
        for source in tokenizer_files:
            shutil.copyfile(source, draft / source.name)


def check(path: Path, params: model.Params, format: str) -> None:
    """Writes one matrix to a scratch folder, so that a refusal comes before the calibration."""
    target = jq.interchange.gguf if path.suffix == ".gguf" else jq.interchange.hf
    tensors = {"q_proj.weight": jq.quantize(params["layers"]["q_proj"][0], format)}
    with tempfile.TemporaryDirectory() as scratch:
        target.write(Path(scratch, path.name), tensors, {})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m examples.smollm.export",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file to calibrate on")
    parser.add_argument("output", type=Path, help="a .gguf file, or a folder")
    parser.add_argument("--format", help="q4_0 for a file and int4/64:scale(bf16) for a folder")
    parser.add_argument("--tokens", type=int, default=8192, help="how much of the text to use")
    parser.add_argument("--model", default=model.REPOSITORY, help="a SmolLM2 on the hub")
    args = parser.parse_args(argv)
    format = args.format or ("q4_0" if args.output.suffix == ".gguf" else "int4/64:scale(bf16)")
    if not args.output.resolve().parent.is_dir():
        parser.error(f"there is no folder {args.output.parent}")
    text = args.text.read_text(encoding="utf-8-sig")
    params, tokenizer = model.load(args.model)
    check(args.output, params, format)
    tokens = tokenizer.encode(text).ids[: args.tokens]
    write(args.output, quantized(params, format, tokens), args.model)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as problem:
        sys.exit(f'error: {problem}. This example needs an extra: pip install ".[examples]"')
    except (ValueError, OSError) as problem:
        sys.exit(f"error: {problem}")
