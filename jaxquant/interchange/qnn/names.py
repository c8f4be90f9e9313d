"""Our names for a model's tensors, and how they meet the names in a file.

A weight is named by its key path, `block/kernel`. The activation that meets it is named by the
site, `scope:block/kernel`, and the operands of any other site by `site.lhs` and `site.rhs`. One
layer of a stack has its index appended: `blocks/kernel[3]`.

    >>> loosely("params/layer1/0/conv1/kernel"), loosely("layer1.0.conv1.weight")
    ('layer1_0_conv1', 'layer1_0_conv1')
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

Names = Mapping[str, str | None] | Callable[[str], str | None] | None
SIDES = (".lhs", ".rhs")


def indexed(name: str, index: Sequence[int]) -> str:
    return name + "".join(f"[{i}]" for i in index)


def loosely(name: str) -> str:
    """What is left of a weight's name without the habits of any one framework."""
    words = re.findall(r"[^\W_]+", name.lower())
    for endings in (("permute", "value"), ("weight", "kernel", "w")):
        words = words[:-1] if words[1:] and words[-1] in endings else words
    return "_".join(words[1:] if words[1:] and words[0] == "params" else words)


class Renamer:
    """Applies the `names` argument, and remembers which of its entries were used."""

    def __init__(self, names: Names) -> None:
        if not (names is None or callable(names) or isinstance(names, Mapping)):
            raise TypeError(
                "names is a dict or a function from our names to the file's, but got "
                f"{type(names).__name__}."
            )
        self.names = names
        self._asked: set[str] = set()

    def covers(self, ours: str) -> bool:
        return callable(self.names) or (self.names is not None and ours in self.names)

    def __call__(self, ours: str) -> str | None:
        """The file's name for a tensor, or None to leave the tensor out."""
        self._asked.add(ours)
        theirs = self.names(ours) if callable(self.names) else (self.names or {}).get(ours, ours)
        if theirs is not None and not isinstance(theirs, str):
            raise TypeError(f"names must give text or None for {ours!r}, not {theirs!r}.")
        return theirs

    def unused(self) -> list[str]:
        keys: Iterable[str] = self.names if isinstance(self.names, Mapping) else ()
        return [key for key in keys if key not in self._asked]
