"""What a sandbox may say to the person's terminal, and which of its modes that has changed.

A terminal obeys its output. Some sequences read or set the clipboard, transfer files, or control the terminal's
program, so of the control strings only those pass that are known to be harmless.
"""

import re

_ESC = b"\x1b"
# The title, the palette, a link, a notification or progress, the default colours, their resets, and prompt marks.
_HARMLESS = rb"\](?:[0-248]|1[0-2]|104|11[0-2]|133|9;4)(?:;[^\x00-\x1f\x7f]*)?(?:\x07|\x1b\\)"
_SEQUENCE = re.compile(
    rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|[ -/]+[0-~]|[0-OQ-WY-Z\\`-jl-~]|%s)" % _HARMLESS,
)
_UNFINISHED = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[ -/]*|\][^\x00-\x1f\x7f]*\x1b?)\Z")
# `ESC k` names a window in screen and tmux.
_STRING_STARTS = frozenset(b"]PX^_k")
_STRING_END = re.compile(rb"[\x07\x18\x1a]|(?=\x1b)")
# ESC, a request for the answerback message, and in UTF-8 the one-character forms of ESC and a letter.
_SPECIAL = re.compile(rb"\x1b|\x05|\xc2(?![\xa0-\xbf])[\x80-\x9f]?")
_LONGEST = 8192
_MODE = re.compile(rb"\x1b\[\?([\d;]{1,64})([hl])")
_KEYBOARD = re.compile(rb"\x1b\[>4(;\d{0,3})?m|\x1b\[[>=][\d;]{0,8}u|\x1b\[<\d{0,3}u|\x1b[=>]")
# Reports of the title, printing, and a change of the character set, which could bring back 8-bit controls.
_UNWANTED = re.compile(rb"\x1b\[0*2[01](?:;[\d;]*)?t|\x1b\[[0-?]*i|\x1b%.|\x1b [FG]")
# Mode -> whether it is on in a terminal that nothing has changed.
_USUAL = {
    **dict.fromkeys((1, 5, 6, 9, 47, 69, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 1016), False),
    **dict.fromkeys((1047, 1049, 2004, 2026, 2031, 2048), False),
    **dict.fromkeys((7, 25), True),
}
_OTHER_SCREENS = (47, 1047, 1049)
# Plain attributes, ASCII, no insertion, and the whole screen to scroll in, with the cursor where it is.
_PLAIN = b"\x1b[0m\x1b(B\x0f\x1b[4l\x1b7\x1b[r\x1b8"
_PLAIN_KEYBOARD = b"\x1b[>4;0m\x1b[<99u\x1b[=0u\x1b>"
_OWN_COLOURS = b"\x1b]104\x07\x1b]110\x07\x1b]111\x07\x1b]112\x07"


class OutputFilter:
    """It passes on whole sequences only, so the terminal is never left in the middle of one."""

    def __init__(self) -> None:
        self._held = b""
        self._is_dropping = self.is_mid_line = False
        self.forget()

    def forget(self) -> None:
        """The terminal has been put back as it was."""
        self._modes: dict[int, bool] = {}
        self._keyboard: dict[bytes, bytes] = {}
        self._has_sequences = self._has_colours = False

    def feed(self, data: bytes) -> bytes:
        data, self._held, at, passed = self._held + data, b"", 0, []
        while at < len(data):
            if self._is_dropping:
                if not (end := _STRING_END.search(data, at)):
                    break
                at, self._is_dropping = end.end(), False
            if not (special := _SPECIAL.search(data, at)):
                passed.append(self._text(data[at:]))
                break
            start = special.start()
            passed.append(self._text(data[at:start]))
            at = special.end()
            if special[0] != _ESC:
                self._held = b"\xc2" if special[0] == b"\xc2" and at == len(data) else b""
            elif sequence := _SEQUENCE.match(data, start, start + _LONGEST):
                at = sequence.end()
                passed.append(self._checked(sequence[0]))
            elif len(data) - start < _LONGEST and _UNFINISHED.match(data, start):
                self._held = data[start:]
                break
            else:
                self._is_dropping = data[at] in _STRING_STARTS
        return b"".join(passed)

    def _text(self, text: bytes) -> bytes:
        if text and not self.is_full_screen:
            self.is_mid_line = text[-1] not in b"\r\n"
        return text

    def _checked(self, sequence: bytes) -> bytes:
        if _UNWANTED.fullmatch(sequence) or (
            sequence[1:2] == b"]" and re.search(rb"\xc2[\x80-\x9f]", sequence)
        ):
            return b""
        self._has_sequences = True
        if mode := _MODE.fullmatch(sequence):
            for number in map(int, filter(None, mode[1].split(b";"))):
                if number in _USUAL:
                    self._modes[number] = mode[2] == b"h"
        elif _KEYBOARD.fullmatch(sequence):
            self._keyboard[sequence[-1:] if sequence[1:2] == b"[" else b"keypad"] = sequence
        elif sequence.startswith((b"\x1b]4;", b"\x1b]10;", b"\x1b]11;", b"\x1b]12;")) and sequence.count(
            b";"
        ) > (sequence.count(b";?") * (2 if sequence[2:3] == b"4" else 1)):
            self._has_colours = True
        return sequence

    def _changed_modes(self) -> dict[int, bool]:
        return {number: is_on for number, is_on in self._modes.items() if is_on != _USUAL[number]}

    @property
    def is_full_screen(self) -> bool:
        return any(self._modes.get(number) for number in _OTHER_SCREENS)

    def undoing(self) -> bytes:
        """What makes the terminal fit to read and type at."""
        modes = [_setting(number, not is_on) for number, is_on in self._changed_modes().items()]
        keyboard = _PLAIN_KEYBOARD if self._keyboard else b""
        colours = _OWN_COLOURS if self._has_colours else b""
        return b"".join([keyboard, *modes, colours, _PLAIN]) if self._has_sequences else b""

    def redoing(self) -> bytes:
        """What gives the sandbox's program its modes back afterwards."""
        modes = [_setting(number, is_on) for number, is_on in self._changed_modes().items()]
        return b"".join([*modes, *self._keyboard.values()])


def _setting(mode: int, is_on: bool) -> bytes:
    return b"\x1b[?%d%s" % (mode, b"h" if is_on else b"l")
