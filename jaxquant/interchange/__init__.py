"""Other tools' files and conventions. Their signs, axes and spellings go no further than this."""

from jaxquant.interchange import onednn, onnx, qnn

__all__ = ["onednn", "onnx", "qnn"]
