"""One call on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Job:
    """Runs one call on a new thread. An executor refuses work once the main thread has ended."""

    def __init__(self, name: str, work: Callable[..., Any], *arguments: Any) -> None:
        self._outcome: Future[Any] = Future()
        self._thread = threading.Thread(target=self._run, args=(work, arguments), name=name)
        self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def result(self) -> Any:
        self.wait()
        return self._outcome.result()

    def _run(self, work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            self._outcome.set_result(work(*arguments))
        except BaseException as error:
            self._outcome.set_exception(error)
