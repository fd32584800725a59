"""Draw some of a report's figures in a second process, as Matplotlib can use only one core.

The process starts with the job, and so imports its libraries while the fit is being set up. It is
a new interpreter, since a fork is not safe beside MPI and threads.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from dustsep.cluster.resources import spare_the_collector

if TYPE_CHECKING:
    from dustsep.report.drawing import Sections

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Painter:
    """A second process, which lives as long as the `with` block.

    It only saves time. What it fails to draw is drawn by the caller, who then meets any error.
    """

    def __enter__(self) -> Self:
        self._process: Any = None
        with suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()

    def ask(self, request: Path | int) -> Any:
        """Return `serve`'s reply to a request, or None if the process has ended."""
        with suppress(OSError, ValueError, EOFError, pickle.UnpicklingError):
            if self._process:
                pickle.dump(request, self._process.stdin)
                self._process.stdin.flush()
                return pickle.load(self._process.stdout)
        return None


class SharedDrawing:
    """The painter begins at once with a report's first part, and the caller later with its last."""

    def __init__(self, painter: Painter, folder: Path) -> None:
        self._takers: dict[int, object] = {}
        self._drawn: dict[int, Sections | None] = {}
        self._thread = threading.Thread(target=self._relay, args=(painter, folder), daemon=True)
        self._thread.start()

    def _takes(self, part: int, taker: object) -> bool:
        return self._takers.setdefault(part, taker) is taker  # in one step, so it needs no lock

    def _relay(self, painter: Painter, folder: Path) -> None:
        for part in range(painter.ask(folder.absolute()) or 0):
            if self._takes(part, painter):
                self._drawn[part] = painter.ask(part)

    def finish(self, count: int, draw: "Callable[[int], Sections]") -> "list[Sections]":
        """Call `draw` for the parts that are left, and return all `count` parts in order."""
        for part in reversed(range(count)):
            if self._takes(part, self):
                self._drawn[part] = draw(part)
        self._thread.join()
        drawn = map(self._drawn.get, range(count))
        return [draw(part) if own is None else own for part, own in enumerate(drawn)]


def serve() -> None:
    """Answer a folder with the number of parts in its report, and a number with that part."""
    # The replies get a channel of their own, so that nothing which a library prints can spoil them.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    spare_the_collector()
    from dustsep.report.page import PARTS, draw_part
    from dustsep.results.store import read_result

    while True:  # until the input ends, as it does even if the job is killed
        if isinstance(request := pickle.load(sys.stdin.buffer), Path):
            tree = read_result(request)
            pickle.dump(len(PARTS), replies)
        else:
            pickle.dump(draw_part(tree, request), replies)
        replies.flush()
