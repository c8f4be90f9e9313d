"""The manual as a static site: `sphinx-build -W docs site`."""

import enum
import inspect
import re
from pathlib import Path
from typing import Any

import jaxquant

project, release = "jaxquant", jaxquant.__version__
extensions = ["myst_parser"]
extensions += [f"sphinx.ext.{name}" for name in ("autodoc", "autosummary", "napoleon", "viewcode")]
html_theme, html_title, html_show_copyright = "furo", f"jaxquant {release}", False
myst_heading_anchors = 4
default_role = "code"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True


def _docstring(app: Any, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    """Docstrings write "`QArray`s", where reStructuredText needs an escaped space."""
    lines[:] = [re.sub(r"(`[^`]+`)(\w?)", _escaped, line) for line in lines]


def _escaped(match: re.Match[str]) -> str:
    return rf"{match[1]}\ {match[2]}" if match[2] else match[0]


def _unlink_folders(page: Path, text: list[str]) -> None:
    """A site has no page for a folder of the repository."""

    def link(match: re.Match[str]) -> str:
        return match[1] if (page.parent / match[2]).is_dir() else match[0]

    text[0] = re.sub(r"\[([^\]]+)\]\(([\w./-]+)\)", link, text[0])


def _list_functions(app: Any, page: str, text: list[str]) -> None:
    names = [name for name in jaxquant.__all__ if inspect.isfunction(getattr(jaxquant, name))]
    text[0] = text[0].replace("{{ functions }}", "\n   ".join(names))


def _skip(app: Any, what: str, name: str, obj: Any, skip: bool, options: Any) -> bool | None:
    """An enum's members are shown though they have no docstrings."""
    return False if isinstance(obj, enum.Enum) else None


def setup(app: Any) -> None:
    app.connect("source-read", _list_functions)
    app.connect("autodoc-skip-member", _skip)
    app.connect("autodoc-process-docstring", _docstring)
    app.connect("source-read", lambda _, name, text: _unlink_folders(app.srcdir / name, text))
    app.connect("include-read", lambda _, path, __, text: _unlink_folders(app.srcdir / path, text))
