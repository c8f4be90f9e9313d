"""Optional packages, which are imported only when they are needed."""

import importlib
from types import ModuleType


def optional(package: str, extra: str | None = None) -> ModuleType:
    """Imports `package`, or raises an error that names the pip `extra` (by default `package`)."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        remedy = f"pip install 'jaxquant[{extra or package}]'"
        raise ImportError(f"This needs the {package} package: {remedy}.") from error
