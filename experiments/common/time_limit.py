"""A wall-clock limit for a block of code."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

RETRY_SECONDS = 10
"""Interval at which the exception is raised again, because Python discards exceptions raised in finalizers."""


class TimeLimitReached(BaseException):
    """Like `KeyboardInterrupt`, not an `Exception`, so that error handlers do not catch it."""


@contextmanager
def limit_time(seconds: float) -> Iterator[None]:
    """Raise `TimeLimitReached` in the main thread after `seconds`, which must be positive. Requires POSIX."""

    def raise_time_limit(signal_number: int, frame: object) -> None:
        raise TimeLimitReached

    previous_handler = signal.signal(signal.SIGALRM, raise_time_limit)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, RETRY_SECONDS)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
