"""Other tools' files and conventions. Their signs, axes and spellings go no further than this."""

from jaxquant.interchange import gguf, hf, onednn, onnx, qnn

__all__ = ["gguf", "hf", "onednn", "onnx", "qnn"]
