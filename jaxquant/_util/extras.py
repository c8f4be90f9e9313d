"""Optional packages, which are imported only when they are needed."""

import importlib
from types import ModuleType


def optional(package: str, extra: str | None = None) -> ModuleType:
    """The package, or an error that names its extra. That has the package's name by default."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        remedy = f"pip install 'jaxquant[{extra or package}]'"
        raise ImportError(f"This needs the {package} package: {remedy}.") from error
