"""Defers Ctrl-C until the current training step is complete."""

import signal
import threading
from collections.abc import Callable
from typing import Any


class DeferredInterrupt:
    """Defers the first ``KeyboardInterrupt`` until the context exits. A second SIGINT raises immediately."""

    is_pending = False
    #: Called at the first SIGINT.
    on_interrupt: Callable[[], None] | None = None

    def __enter__(self) -> DeferredInterrupt:
        has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self._is_installed = has_default_handler and threading.current_thread() is threading.main_thread()
        if self._is_installed:
            signal.signal(signal.SIGINT, self._handle_signal)
        return self

    def _handle_signal(self, *_: Any) -> None:
        if self.is_pending:
            raise KeyboardInterrupt
        self.is_pending = True
        if self.on_interrupt is not None:
            self.on_interrupt()

    def __exit__(self, exception_type: Any, *_: Any) -> None:
        if self._is_installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_pending and exception_type is not KeyboardInterrupt:
            raise KeyboardInterrupt
