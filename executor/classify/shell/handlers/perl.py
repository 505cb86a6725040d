"""Perl one-liners. Only a small language of matching, arithmetic and printing is accepted as harmless.

Only perl can parse Perl, so wherever a character could be read in two ways, the code is refused.
"""

from __future__ import annotations

import re

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import CHANGE, CREATE, OVERWRITE
from executor.classify.shell.values import ANYTHING, Argument

_BEFORE_PATTERN = {"if", "unless", "and", "or", "not", "print", "split", "while", "until", "grep"}
_WORDS = _BEFORE_PATTERN | {
    *("BEGIN", "END", "STDERR", "STDOUT", "abs", "chomp", "chop", "chr", "cmp", "defined", "die", "else"),
    *("elsif", "eof", "eq", "exists", "exit", "for", "foreach", "ge", "gmtime", "gt", "hex", "index", "int"),
    *("join", "keys", "last", "lc", "lcfirst", "le", "length", "localtime", "lt", "map", "my", "ne", "next"),
    *("oct", "ord", "pop", "printf", "push", "quotemeta", "reverse", "say", "scalar", "shift", "sprintf"),
    *("sqrt", "substr", "time", "uc", "ucfirst", "undef", "unshift", "values", "x"),
}
_PART = r"(?:\\.|(?!(?P=mark))[^\\])*(?P=mark)"
_BRACED = r"\{(?:\\.|[^\\{}])*\}"
_TOKEN = re.compile(
    rf"""
      (?P<blank>\s+)
    | (?P<quoted>(?<!-)(?:(?P<two>s|(?P<tr>y|tr))|m|(?P<qq>qq))
        (?:(?P<mark>[/|!\#:%~]){_PART}(?(two){_PART})|{_BRACED}(?(two){_BRACED}))
        (?(qq)|(?(tr)[cdsr]*+|[gimsxrn]*+))(?!\w)
        | "(?:\\.|[^\\"])*")
    | (?P<value>(?<!\w)'(?:\\.|[^\\'])*' | [0-9]+(?:\.(?!\.)[0-9]*)? | [)\]] | \+\+ | --
        | (?:\$\#?|@)(?!ARGV|SIG|INC)(?:[0-9]++|[A-Za-z_]\w*+)(?![:']) | \$[.,/\\&])
    | (?P<word>[A-Za-z_]\w*+(?!:))
    | (?P<tricky><>|<STDIN>|[/<%*])
    | (?P<operator>&&|\|\||[-+=!~>.,;?:(\[{{}}])
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_MATCH = re.compile(r"/(?:\\.|[^\\/])*/[gimsx]*+(?!\w)", re.DOTALL)
# References, which may be symbolic and so reach @ARGV or any function; here-documents; POD; attributes.
_INDIRECT = re.compile(r"[\]}]\s*[\[{(]|->|<<|(?:^|\n)=|\bmy\b[^;=]*:")
_SIMPLE_INTERPOLATION = re.compile(r"\$\{\w+\}|\$\w+\[-?[0-9]+\]")
_CODE_IN_QUOTES = re.compile(r"[$@]\s*+\S?[\w:']*+\s*+(?:->)?[$@]?[\[{]|\([?*]+\{|\\[pPN]")
_LONGEST = 4000
# Without -i, perl opens its operands as `open` does: "rm x|" is a command, and ">x" empties x.
_MAGIC_NAME = re.compile(r"[|<>]")


def is_harmless(code: Argument) -> bool:
    text = code.text
    if not code.literal or len(text) > _LONGEST:
        return False
    position, previous, after_value = 0, ";", False
    skeleton = ""
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            return False
        kind, source = token.lastgroup, token[0]
        if kind == "tricky" and source in ("<>", "<STDIN>"):
            kind = "value"
        elif kind == "tricky" and after_value:
            # In `print $x /a/`, perl guesses from the spaces that a pattern follows a file handle.
            if text[position - 1].isspace() and text[position + 1 : position + 2] not in (" ", "="):
                return False
        elif kind == "tricky":
            starts_term = previous in _BEFORE_PATTERN or not (previous.isidentifier() or previous in "}/")
            token = _MATCH.match(text, position) if starts_term else None
            if token is None:
                return False
            kind, source = "quoted", token[0]
        if kind == "word" and source not in _WORDS:
            return False
        if kind == "quoted" and _may_hold_code(source):
            return False
        position = token.end()
        skeleton += "''" if kind == "quoted" or source[0] == "'" else source
        if kind != "blank":
            previous, after_value = source, kind in ("value", "quoted")
    return not _INDIRECT.search(skeleton)


def _may_hold_code(quoted: str) -> bool:
    # perl takes the backslash off an escaped delimiter before it looks for code.
    unescaped = re.sub(r"\\(?=\W)", "", quoted)
    return _CODE_IN_QUOTES.search(_SIMPLE_INTERPOLATION.sub("$v", unescaped)) is not None


def handle_perl(run: Invocation) -> None:
    code, files = run.values("-e"), run.operands
    if not code:
        if run.has("-v", "-V") and not files:
            return
        run.unknown(files[0].span if files else run.span, "on code that the text does not show")
        files = files[1:]
    elif not is_harmless(_joined(code)):
        run.unknown(code[0].span, "on code that may do more than match and print")
    if run.has("-i"):
        run.apply_role("overwrite", files)
        for suffix in run.values("-i"):
            for file in files:
                run.path(
                    OVERWRITE, file.with_text(ANYTHING if "*" in suffix.text else file.text + suffix.text)
                )
    elif code:
        run.apply_role("read", files)
        for file in files:
            if not file.literal or _MAGIC_NAME.search(file.text):
                run.unknown(file.span, "on a name that it may take for a command")


def _joined(lines: list[Argument]) -> Argument:
    unclear = next((line for line in lines if not line.literal), None)
    return unclear or lines[0].with_text("\n".join(line.text for line in lines))


def handle_rename(run: Invocation) -> None:
    """Perl's rename keeps existing files. util-linux's, whose first operand is plain text, replaces them."""
    code = run.values("-e") or run.operands[:1]
    files = run.operands if run.has("-e") else run.operands[1:]
    anywhere = Argument(ANYTHING, run.span)
    is_perl = bool(code) and is_harmless(_joined(code)) and code[0].text.startswith(("s/", "y/", "tr/"))
    if not is_perl:
        run.unknown(run.span, "with an expression that may be any Perl code")
    for file in files or [anywhere]:
        run.path(CHANGE, file, "rename {}")
    replaces = not is_perl or run.has("-f") or run.possible_flag
    run.path(OVERWRITE if replaces else CREATE, anywhere, "give files new names")
