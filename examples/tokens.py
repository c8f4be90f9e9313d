"""The tokenizer of a model on the Hugging Face hub."""

from typing import Any


def load_tokenizer(repository: str) -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    # From its version 1, the library encodes only with a compiled tokenizer.
    return tokenizer if hasattr(tokenizer, "encode") else tokenizer.compile()
