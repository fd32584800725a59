"""Turning a signal into `KeyboardInterrupt`, at a moment when that is safe."""

import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_RETRY_SECONDS = 0.005


@contextmanager
def _handling(numbers: Sequence[int], act: Callable[[int], None]) -> Iterator[None]:
    def handle(number: int, frame: FrameType | None) -> None:
        # Numba crashes if Python raises while it is boxing a kernel's result, so try again soon.
        modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
        if any(name.startswith(("numba", "namedtuple_")) for name in modules):
            threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), number)).start()
        else:
            act(number)

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)


def stopping_on_signals() -> AbstractContextManager[None]:
    """For the command line: unwind as on Ctrl-C, which saves finished work."""

    def stop(number: int) -> None:
        for each in _STOP_SIGNALS:  # a second signal must not cut the saving short
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt(number)

    return _handling(_STOP_SIGNALS, stop)


@contextmanager
def interruptible() -> Iterator[None]:
    """For calls from Python: Ctrl-C runs the caller's own handler, but never inside Numba."""
    callers = signal.getsignal(signal.SIGINT)
    if not callable(callers) or threading.current_thread() is not threading.main_thread():
        yield
        return
    with _handling([signal.SIGINT], lambda number: callers(number, None)):
        yield
