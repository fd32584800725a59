"""Turn a signal into `KeyboardInterrupt`, at a moment when that is safe."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def _caller_of_numba(frame: FrameType | None) -> FrameType | None:
    """Return the frame that called into Numba, or None if `frame` does not run inside Numba."""
    caller = None
    for each, _ in traceback.walk_stack(frame):
        if each.f_globals.get("__name__", "").startswith(("numba", "namedtuple_")):
            caller = each.f_back
    return caller


@contextmanager
def _handling(numbers: Sequence[int], act: Callable[[int], None]) -> Iterator[None]:
    def handle(number: int, frame: FrameType | None) -> None:
        if (caller := _caller_of_numba(frame)) is None:
            return act(number)

        # Numba crashes if Python raises while it is boxing a kernel's result. So, as a debugger
        # would, stop at the caller's next line.
        def on_return(*_: object) -> None:
            sys.settrace(None)
            act(number)

        caller.f_trace = on_return
        return sys.settrace(lambda *_: None)

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)


def stopping_on_signals() -> AbstractContextManager[None]:
    """Return a context in which SIGINT, SIGTERM and SIGUSR1 raise `KeyboardInterrupt`.

    The command line uses it to unwind as on Ctrl-C, which saves finished work. The exception
    carries the signal's number.
    """

    def stop(number: int) -> None:
        for each in _STOP_SIGNALS:  # a second signal must not cut the saving short
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt(number)

    return _handling(_STOP_SIGNALS, stop)


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C run the caller's own handler, but never while Numba's code is running.

    This is for calls from Python. It does nothing off the main thread, or where SIGINT has no
    Python handler.
    """
    callers = signal.getsignal(signal.SIGINT)
    if not callable(callers) or threading.current_thread() is not threading.main_thread():
        yield
        return
    with _handling([signal.SIGINT], lambda number: callers(number, None)):
        yield
