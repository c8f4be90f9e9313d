"""Reads and writes other tools' quantized files, and converts their conventions to ours."""

from jaxquant.interchange import gguf, hf, onednn, onnx, qnn

__all__ = ["gguf", "hf", "onednn", "onnx", "qnn"]
