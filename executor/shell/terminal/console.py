"""What a terminal session needs of the person's own terminal."""

from collections.abc import Callable
from typing import Protocol

from executor.model.result import Result


class Console(Protocol):
    # The exit status, once a signal has told the executor to end, or the terminal has gone.
    leaving_with: int | None

    def size(self) -> bytes:
        """Rows, columns, width and height, with spaces between. Empty where there is no terminal."""

    def start(self, on_input: Callable[[bytes], None], on_message: Callable[[bytes, bytes], None]) -> None:
        """From now on, pass on what is typed, and each change of size or interrupt. Empty input is its end."""

    def show(self, stream: int, data: bytes) -> None:
        """The sandbox's output. It waits while the person is being asked something."""

    def reset(self) -> None:
        """Undo what programs that are now gone did to the screen."""

    def tell(self, *messages: str) -> None: ...

    def tell_result(self, result: Result) -> None: ...

    def confirm(self, about: str, question: str) -> bool:
        """Only the person can see the question and answer it. With no terminal the answer is no."""
