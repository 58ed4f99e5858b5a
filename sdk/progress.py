"""A progress bar on stderr, if that is a terminal."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

Progress = Callable[[str, float], None]
"""Takes what is being worked on, and the share of it that is done."""

_STEPS = 40


@contextlib.contextmanager
def progress_bar(verb: str) -> Iterator[Progress]:
    """A bar that is labelled with the verb and the name, and vanishes at the end."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    console = Console(stderr=True)
    # Without a thread of its own, the bar is safe to fork under.
    with progress.Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=_STEPS)

        @functools.lru_cache(maxsize=1)
        def draw(name: str, steps: int) -> None:
            bar.update(task, description=f"{verb} {name}", completed=steps, refresh=True)

        yield lambda name, share: draw(name, int(_STEPS * share))
