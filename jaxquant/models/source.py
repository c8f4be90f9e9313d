"""A float model in a folder or on the Hugging Face hub, whose files are fetched when needed."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._util.extras import optional
from jaxquant.interchange import hf
from jaxquant.interchange.checkpoint import blaming
from jaxquant.interchange.hf.reading import Folder
from jaxquant.interchange.hf.settings import FLOATS, read_json, settings_in
from jaxquant.interchange.hf.weights import INDEX, SINGLE
from jaxquant.models.config import EMBEDDING, HEAD, Config, parse

# The files that transformers reads besides the config and weights, and then globs for more.
COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("vocab.json", "merges.txt", "added_tokens.json", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json"),
)
LICENCES, MORE_TEMPLATES = "LICENSE*", "additional_chat_templates/*.jinja"
_OTHERS = (
    "The built-in decoder is Llama 2 and 3, Mistral, Qwen 2 and 3, and SmolLM2. For another "
    'model, see "Your own model" in docs/reference/quantize.md.'
)


class Source:
    """A model's files. Its weights are not fetched until they are needed, so a refusal is quick.

    Attributes:
        folder: Where its files are.
        record: Its config.json.
        config: The same, as the decoder takes it.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self._local = os.fspath(name), Path(name).exists()
        if Path(name).is_file():
            raise ValueError(f"{name} is a file. Give the folder that holds config.json.")
        if not self._local and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name):
            raise ValueError(f"There is no folder {name}, and a name on the hub is OWNER/MODEL.")
        self.folder = self._fetch("config.json", *COMPANIONS, LICENCES, MORE_TEMPLATES)
        self.record = self.read("config.json")
        if settings_in(self.record):
            raise ValueError(f"{name} is quantized already. Give the float model.")
        try:
            self.config = parse(self.record)
        except ValueError as error:
            raise ValueError(f"Cannot run {name}: {error}. {_OTHERS}") from None

    def _fetch(self, *patterns: str) -> Path:
        if self._local:
            return Path(self.name)
        hub = optional("huggingface_hub", "hub")
        try:
            return Path(hub.snapshot_download(self.name, allow_patterns=list(patterns)))
        except Exception as error:  # Its HTTP and download errors share no base class.
            cause = " ".join(str(error).split())
            raise OSError(f"{self.name} is no folder, and the hub's client says: {cause}") from None

    def read(self, name: str, needed: bool = True) -> dict[str, Any]:
        """Parses one of the model's JSON files. An absent one that is not `needed` gives {}."""
        if (self.folder / name).is_file():
            return read_json(self.folder / name)
        if needed:
            raise ValueError(f"{self.name} has no {name}.")
        return {}

    @functools.cached_property
    def tokenizer_record(self) -> dict[str, Any]:
        """Its tokenizer.json, set so that it neither pads nor truncates."""
        if not (self.folder / "tokenizer.json").is_file():
            raise ValueError(
                f"{self.name} has no tokenizer.json. transformers makes one from older files: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        return self.read("tokenizer.json") | {"truncation": None, "padding": None}

    @functools.cached_property
    def tokenizer(self) -> Any:
        """Its `tokenizers.Tokenizer`."""
        text, package = json.dumps(self.tokenizer_record), optional("tokenizers", "hub")
        try:
            tokenizer = package.Tokenizer.from_str(text)
        except Exception as error:  # It raises nothing narrower.
            raise ValueError(f"Cannot read the tokenizer.json of {self.name}: {error}.") from None
        # From its version 1, the library encodes only with a compiled tokenizer.
        return tokenizer if hasattr(tokenizer, "encode") else tokenizer.compile()

    @functools.cached_property
    def opening(self) -> list[int]:
        """The tokens that its tokenizer puts before a text."""
        encode = self.tokenizer.encode
        whole, plain = (list(encode("a", add_special_tokens=x).ids) for x in (True, False))
        return whole[: whole.index(plain[0])] if plain else []

    def templates(self) -> dict[str, str]:
        """The chat templates by name. As in transformers, .jinja files override JSON configs."""
        paths = {path.stem: path for path in sorted(self.folder.glob(MORE_TEMPLATES))}
        if (path := self.folder / "chat_template.jinja").is_file():
            paths["default"] = path
        found: Any = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
        for name in ("tokenizer_config.json", "chat_template.json"):
            found = found or self.read(name, needed=False).get("chat_template") or {}
        if isinstance(found, list):
            return {each["name"]: each["template"] for each in found}
        return {"default": found} if isinstance(found, str) else found

    def weight(self, name: str) -> np.ndarray:
        """Loads one of `tensors` to the host, and checks that it is finite."""
        entry = self.tensors.entries[name]
        with blaming("read", self.name, name):
            if not np.isfinite(x := entry.load()).all():
                raise ValueError("it holds NaN or infinity")
        return x

    @functools.cached_property
    def tensors(self) -> Folder:
        """Its weights, each read when it is looked up, in the type that the file has."""
        path = self._fetch(SINGLE, INDEX, "model*-of-*.safetensors")
        folder, shapes = hf.read(path), self.config.shapes()
        if self.config.tied and HEAD in folder:  # Some tools keep a tied pair under this name.
            folder.entries.setdefault(EMBEDDING, folder.entries[HEAD])
            shapes[HEAD] = shapes[EMBEDDING]
        # Old checkpoints store the rope's frequencies.
        for name in sorted(name for name in {*shapes, *folder} if not name.endswith(".inv_freq")):
            with blaming("read", self.name, name):
                if name not in folder:
                    raise ValueError("the config needs it, but no file holds it")
                if name not in shapes:
                    raise ValueError(f"the config has no use for it. {_OTHERS}")
                entry = folder.entries[name]
                if entry.shape != shapes[name] or entry.dtype.name not in FLOATS:
                    found = f"{entry.dtype}{list(entry.shape)}"
                    raise ValueError(f"it is {found}, and the config needs floats{shapes[name]}")
        tables = (folder.entries[name].load() for name in (EMBEDDING, HEAD))
        if self.config.tied and HEAD in folder and not np.array_equal(*tables):
            raise ValueError(f"{self.name} has a head of its own, but tie_word_embeddings is true.")
        return folder


def load(name: str | os.PathLike[str]) -> tuple[Config, dict[str, jax.Array], Any]:
    """The config, all weights in float32, and the tokenizer of a folder or a name on the hub."""
    source = Source(name)
    params = {key: jnp.asarray(source.weight(key), "float32") for key in source.config.shapes()}
    return source.config, params, source.tokenizer
