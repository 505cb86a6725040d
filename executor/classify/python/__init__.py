"""What a piece of Python may do, judged from its syntax tree.

The invariant behind `read_only`: a value that the walk has lost track of is harmless. Whatever could do
harm (a module, `os.remove`, `open`, a session) is followed by name, and makes the code `unknown` at the
point where it would slip out of sight. Attributes of untracked values are judged by an allow-list.
"""

import ast
from collections.abc import Callable, Collection

from executor.classify.python.names import NameBindings
from executor.classify.python.recorder import EffectRecorder
from executor.classify.python.source import Source, UnreadablePython
from executor.classify.python.statements import StatementWalker
from executor.model.effects import Classification, Effect, EffectKind


def classify_python(
    code: str,
    *,
    shell: Callable[[str], Classification] | None = None,
    defined: Collection[str] = (),
    is_local_module: Callable[[str], bool] | None = None,
) -> Classification:
    """Classify `code` without running it.

    `shell` classifies the commands that it starts. `defined` holds the names that earlier code left in its
    namespace. `is_local_module` says whether a file in the working folder would be imported for a name.
    """
    source = Source(code)
    try:
        tree: ast.Module = source.parse()
        recorder = EffectRecorder(source, shell)
        StatementWalker(recorder, NameBindings(tree, defined), is_local_module).run(tree)
    except UnreadablePython as error:
        return Classification(
            code, (Effect(EffectKind.UNKNOWN, None, error.span, error.reason),), error.syntax
        )
    except (RecursionError, MemoryError):
        too_deep = Effect(
            EffectKind.UNKNOWN, None, (0, len(code)), "run Python that is nested too deeply to read"
        )
        return Classification(code, (too_deep,))
    return Classification(code, recorder.effects(), methods=tuple(recorder.methods.items()))
