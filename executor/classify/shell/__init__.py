"""Classifies bash: parse the text, walk it as bash would, and ask each program's rule for its effects.

`parser` gives a tree, and `walker` runs through it. For each program, `invocation` turns the words into effects
as the program's rule says, with one of the `handlers` where an argument is a language of its own.
"""

from executor.classify.shell.rulebook import Rulebook, current_rulebook
from executor.classify.shell.walker import Walker
from executor.model.effects import Classification
from executor.model.errors import InputError
from executor.model.shell import ShellContext


def classify_shell(text: str, context: ShellContext | None = None) -> Classification:
    """List what a bash command may do, without running it.

    `classify_shell("rm -rf build").reversibility` is "irreversible", and `.effects` says why. What cannot be told
    from the text, invalid syntax included, is an `unknown` effect. Only a broken rule file raises, a PolicyError.

    `context` is what earlier commands left in the shell. `Sandbox.classify` supplies it.
    """
    if not isinstance(text, str):
        raise InputError(f"a command must be a str, not {type(text).__name__}")
    return Walker(text, current_rulebook(), context).classify()


def classify_with(rulebook: Rulebook, text: str) -> Classification:
    """Classify by these rules, in place of those in force."""
    return Walker(text, rulebook, None).classify()
