"""Showing an agent's text to a person without letting it act on their terminal."""

_WIDTH = 100


def printable(text: str) -> str:
    """Escape control and bidirectional characters. Line breaks and tabs stay."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def underline(text: str, span: tuple[int, int]) -> tuple[str, str]:
    """The line where `span` starts, cut to fit a terminal, and a line of carets under the span."""
    start, end = span
    line_start = text.rfind("\n", 0, start) + 1
    line_end = text.find("\n", start)
    if line_end < 0:
        line_end = len(text)
    left = line_start if line_end - line_start <= _WIDTH else max(line_start, start - _WIDTH // 3)
    right = min(line_end, left + _WIDTH)
    end = max(start, min(end, right))
    before, marked, after = (
        printable(part).replace("\t", " ") for part in (text[left:start], text[start:end], text[end:right])
    )
    if left > line_start:
        before = f"...{before}"
    if right < line_end:
        after = f"{after}..."
    return before + marked + after, " " * len(before) + "^" * max(1, len(marked))


class Explanation:
    """Why an action did not run, or did not end as asked. `text` may quote lines of the action, with carets.

    `unquoted` leaves those out, and is what may be stored: a quoted line can be cut in the middle of a secret,
    where no redactor would know it.
    """

    # Not a dataclass, since importing that would slow the start of each hook.
    __slots__ = ("text", "unquoted")

    def __init__(self, text: str = "", unquoted: str = "") -> None:
        self.text = text
        self.unquoted = unquoted

    @staticmethod
    def of(*parts: "Explanation | str", separator: str = "") -> "Explanation":
        """The parts, one after another. A str quotes nothing."""
        whole = [Explanation(part, part) if isinstance(part, str) else part for part in parts]
        return Explanation(
            separator.join(part.text for part in whole if part.text),
            separator.join(part.unquoted for part in whole if part.unquoted),
        )

    @staticmethod
    def lines(*parts: "Explanation | str") -> "Explanation":
        return Explanation.of(*parts, separator="\n")

    @staticmethod
    def pointing_at(sentence: str, text: str, span: tuple[int, int]) -> "Explanation":
        """A sentence about `span`, and that place in `text`."""
        sentence = printable(sentence).replace("\n", "\\n")
        line, carets = underline(text, span)
        return Explanation(f"{sentence}\n  {line}\n  {carets}", sentence)

    def __bool__(self) -> bool:
        return bool(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Explanation) and (self.text, self.unquoted) == (other.text, other.unquoted)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Explanation({self.text!r})"


NO_EXPLANATION = Explanation()
