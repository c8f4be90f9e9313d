"""Progress bars, which need the `progress` extra and are left out without it."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def bar(title: str, total: int | None, shown: bool = True) -> Iterator[Callable[[], object]]:
    """Gives the function to call after each step. Work that ends within a second shows nothing."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        shown = False
    if not shown:
        yield lambda: None
        return
    with tqdm(desc=title, total=total, leave=False, delay=1) as meter:
        yield meter.update
