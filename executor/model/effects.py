"""What an action may do. Rules state effects; every verdict is derived from them."""

from enum import StrEnum
from typing import NamedTuple


class Reversibility(StrEnum):
    """How bad an effect is on an unprotected machine, from the mildest to the strictest.

    `read_only` changes nothing that lasts. An ordinary command takes back what is `reversible`. `unknown` cannot
    be told from the text. `irreversible` may destroy information or reach someone.
    """

    READ_ONLY = "read_only"
    REVERSIBLE = "reversible"
    UNKNOWN = "unknown"
    IRREVERSIBLE = "irreversible"


class Scope(StrEnum):
    """Whether an action stays on this machine. Loopback is `local`; a host that is not told is `external`."""

    LOCAL = "local"
    EXTERNAL = "external"


class EffectKind(StrEnum):
    """What an effect does to its target.

    `read`, `create`, `change`, `overwrite` and `delete` act on a path or a table. `fetch` reads from a host, and
    `send` writes to one. `control` alters a process, service or device. `unknown` runs code that cannot be
    judged, and `privilege` needs root or grants rights.
    """

    READ = "read"
    CREATE = "create"
    CHANGE = "change"  # alters a path, and an ordinary command takes it back: git commit
    OVERWRITE = "overwrite"
    DELETE = "delete"
    FETCH = "fetch"  # reads from a host
    SEND = "send"  # writes to a host
    CONTROL = "control"  # alters a local process, service or device for good: kill
    UNKNOWN = "unknown"  # runs code that cannot be judged from the text
    PRIVILEGE = "privilege"


_REVERSIBILITY = {
    EffectKind.READ: Reversibility.READ_ONLY,
    EffectKind.FETCH: Reversibility.READ_ONLY,
    EffectKind.CREATE: Reversibility.REVERSIBLE,
    EffectKind.CHANGE: Reversibility.REVERSIBLE,
    EffectKind.UNKNOWN: Reversibility.UNKNOWN,
    EffectKind.PRIVILEGE: Reversibility.UNKNOWN,
    EffectKind.OVERWRITE: Reversibility.IRREVERSIBLE,
    EffectKind.DELETE: Reversibility.IRREVERSIBLE,
    EffectKind.SEND: Reversibility.IRREVERSIBLE,
    EffectKind.CONTROL: Reversibility.IRREVERSIBLE,
}
_STRICTNESS = {label: rank for rank, label in enumerate(Reversibility)}


def _is_loopback(host: str | None) -> bool:
    if host is None:
        return False
    if host in ("localhost", "::1", "0.0.0.0") or host.endswith(".localhost"):
        return True
    return host.startswith("127.") and host.replace(".", "").isdigit()


class Effect(NamedTuple):
    """One thing that an action may do.

    `target` is a host name for FETCH and SEND, and a path for the path kinds: absolute, starting with `~`,
    or relative to the folder that the action starts in. None means that the text does not tell.
    `span` is the half-open range of characters that causes it; `reason` completes "this would ...".
    `pattern` says that the target is a glob, not a literal name.
    `wraps` marks the privilege of a wrapper such as sudo, whose inner command has effects of its own.
    """

    kind: EffectKind
    target: str | None
    span: tuple[int, int]
    reason: str
    pattern: bool = False
    wraps: bool = False

    @property
    def reversibility(self) -> Reversibility:
        """How bad this effect is. A wrapper's privilege is `read_only`: the inner command has its own."""
        return Reversibility.READ_ONLY if self.wraps else _REVERSIBILITY[self.kind]

    @property
    def external(self) -> bool:
        """Whether it may reach a host other than loopback."""
        return self.kind in (EffectKind.FETCH, EffectKind.SEND) and not _is_loopback(self.target)


# A word after expansion. None where the text does not tell all of it.
Word = str | None


class Call(NamedTuple):
    """The program call behind an effect on the network, from which its request is predicted.

    `title` is the program with its subcommands. `folders` are those that it may run in, as effects name paths.
    """

    effect: Effect
    title: str
    words: tuple[Word, ...]
    operands: tuple[Word, ...]
    # For each flag given: all of its names, and its values.
    flags: tuple[tuple[tuple[str, ...], tuple[Word, ...]], ...]
    folders: tuple[str | None, ...]

    def has(self, *names: str) -> bool:
        return any(name in known for known, _ in self.flags for name in names)

    def values(self, name: str) -> list[Word]:
        return [value for known, values in self.flags if name in known for value in values]


class Classification(NamedTuple):
    """What an action may do, predicted from its `text`: its `effects`, and the verdicts that follow from them.

    `syntax_error` is a message if the text is not valid in its language, else None.
    """

    text: str
    effects: tuple[Effect, ...]
    syntax_error: str | None = None
    # The program calls behind the effects on the network, as far as they were recorded.
    calls: tuple[Call, ...] = ()
    # The HTTP method of each write that names one.
    methods: tuple[tuple[Effect, str], ...] = ()
    # The writes that destroy data in a database. With no target it is the project's own, which may be a file.
    erasures: frozenset[Effect] = frozenset()

    @property
    def reversibility(self) -> Reversibility:
        """That of the strictest effect, or `read_only` if there is none."""
        labels = (effect.reversibility for effect in self.effects)
        return max(labels, key=_STRICTNESS.__getitem__, default=Reversibility.READ_ONLY)

    @property
    def scope(self) -> Scope:
        """`external` if any effect may reach another host, else `local`."""
        return Scope.EXTERNAL if any(effect.external for effect in self.effects) else Scope.LOCAL

    def to_dict(self) -> dict[str, object]:
        """The verdicts and effects, ready for JSON, as `executor classify --json` prints them."""
        return {
            "reversibility": self.reversibility,
            "scope": self.scope,
            "effects": [effect._asdict() for effect in self.effects],
            "syntax_error": self.syntax_error,
        }
