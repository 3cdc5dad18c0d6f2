"""Handle SIGTERM, which job schedulers send, like Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from stable_baselines3.common.vec_env import SubprocVecEnv


@contextmanager
def convert_sigterm_to_sigint() -> Iterator[None]:
    """Convert SIGTERM to SIGINT, which ``learn`` defers until the current step is complete."""
    with ExitStack() as stack:
        # A shell script starts its background jobs with SIGINT ignored.
        if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
            stack.enter_context(_install_handler(signal.SIGINT, signal.default_int_handler))
        stack.enter_context(_install_handler(signal.SIGTERM, _raise_sigint_once))
        yield


@contextmanager
def broadcast_interrupt() -> Iterator[threading.Event]:
    """Yield an event that SIGINT sets. Python raises ``KeyboardInterrupt`` only in the main thread."""
    event = threading.Event()

    def handle_interrupt(*_: Any) -> None:
        event.set()
        raise KeyboardInterrupt

    with _install_handler(signal.SIGINT, handle_interrupt):
        yield event


def ignore_sigterm() -> AbstractContextManager[None]:
    """Ignore SIGTERM within the context, so that a terminating process can finish writing its files."""
    return _install_handler(signal.SIGTERM, _ignore_signal)


class InterruptibleSubprocVecEnv(SubprocVecEnv):
    """A ``SubprocVecEnv`` whose ``close`` tolerates workers that a signal terminated, so the model is still saved."""

    def close(self) -> None:
        with suppress(ConnectionError):
            super().close()


def _raise_sigint_once(*_: Any) -> None:
    # SIGTERM may arrive twice, for the process and for its group. A second SIGINT would interrupt the current step.
    signal.signal(signal.SIGTERM, _ignore_signal)
    signal.raise_signal(signal.SIGINT)


def _ignore_signal(*_: Any) -> None:
    """Do nothing. Unlike ``SIG_IGN``, this handler is not inherited by executed subprocesses."""


@contextmanager
def _install_handler(signal_number: signal.Signals, handler: Callable[..., Any]) -> Iterator[None]:
    """Install ``handler`` for ``signal_number``, and restore the previous handler on exit."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only the main thread may set a handler.
            previous_handler = signal.signal(signal_number, handler)
            stack.callback(signal.signal, signal_number, previous_handler)
        yield
