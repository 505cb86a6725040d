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
    before = "..." * (left > line_start) + before
    after += "..." * (right < line_end)
    return before + marked + after, " " * len(before) + "^" * max(1, len(marked))
