"""A result as text for a model. The executor's own words come last, marked, and are never cut."""

from collections.abc import Iterable

from executor import Result

# About 8,000 tokens. A sandbox keeps far more of a stream than a context window has room for.
MAX_CHARACTERS = 30_000


def marked(texts: Iterable[str]) -> str:
    return "".join(f"[executor] {text}\n" for text in texts if text)


def remarks(result: Result) -> str:
    """Why it was held, denied, timed out or lost, and its notices."""
    return marked((result.reason, *result.notices))


def followed_by(output: str, lines: str) -> str:
    return output + "\n" * bool(lines and output[-1:] not in ("", "\n")) + lines


def clip(text: str, limit: int | None) -> str:
    """Its start and end, in at most `limit` characters."""
    if limit is None or len(text) <= limit:
        return text
    gap = f"\n[... cut from {len(text):,} characters ...]\n"
    kept = max(0, limit - len(gap)) // 2
    return text[:kept] + gap + text[len(text) - kept :] if kept else ""


def transcript(result: Result, limit: int | None = None) -> str:
    return followed_by(clip(result.stdout + result.stderr, limit), remarks(result))


def report(result: Result, limit: int | None) -> str:
    """For a tool whose only answer is text, so it states the exit code, and is never empty."""
    failure = f"exit code {result.exit_code}" if result.exit_code else ""
    return followed_by(transcript(result, limit), marked([failure])) or "(no output)"


class Streams:
    """An `on_output` listener, for output that a program will parse. It keeps `limit` bytes of each stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = {"stdout": bytearray(), "stderr": bytearray()}
        self.overflowed = False

    def __call__(self, stream: str, chunk: bytes) -> None:
        room = self._limit - len(self._kept[stream])
        self._kept[stream] += chunk[:room]
        self.overflowed |= len(chunk) > room

    def text(self, stream: str) -> str:
        return self._kept[stream].decode(errors="replace")
