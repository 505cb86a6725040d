"""What psql, mysql and sqlite3 are given: SQL, and commands that the client carries out itself."""

import re

from executor.classify.sql.dialects import MYSQL, POSTGRES, SQLITE, resolve_dialect
from executor.classify.sql.script import analyze_sql
from executor.model.effects import Classification, Effect, EffectKind

# Lines that only describe or format. Their arguments hold no quote, semicolon or comment mark, so a line that
# is really inside a string can be blanked without moving the end of any string or statement.
_ARGUMENTS = r"(?:[ \t]++(?:\"\w[\w.]*+\"|[\w.%,|+]++\*?|\*))*[ \t\r]*+$"
_HARMLESS_LINE = {
    POSTGRES: r"\\(?:d[A-Za-z]{0,3}\+?|l(?:ist)?\+?|s[fv]\+?|z|x|a|t|q|conninfo|timing|pset)" + _ARGUMENTS,
    SQLITE: r"\.(?:tables|schema|fullschema|indexes|indices|databases|dbinfo|dump|headers?|mode|width|nullvalue"
    r"|separator|show|timer|timeout|changes|bail|echo|quit|exit)" + _ARGUMENTS,
}
_VERTICAL_OUTPUT = re.compile(r"(?<!\\)\\[Gg](?=[ \t\r]*+(?:;|$))", re.MULTILINE)
# Whatever they look like to the server, the client acts on these lines.
_CLIENT_LINE = {
    MYSQL: re.compile(
        r"^[ \t]*+(?:system|source|tee|pager|edit|delimiter|connect|charset)\s", re.I | re.MULTILINE
    ),
    SQLITE: re.compile(r"^(?:\.[a-z]|#|[ \t]*+(?:go|/)[ \t\r]*+(?:$|--|/\*))", re.I | re.MULTILINE),
}


def classify_client_input(text: str, dialect: str) -> Classification:
    """Like `classify_sql`, but `\\dt`, `.tables` and `\\G` are harmless, and a client's variable is unknown."""
    dialect = resolve_dialect(dialect)
    sql = text
    if dialect == MYSQL:
        sql = _VERTICAL_OUTPUT.sub("; ", text)
    elif dialect in _HARMLESS_LINE:
        sql = re.sub(f"(?m)^{_HARMLESS_LINE[dialect]}", lambda line: " " * len(line[0]), text)
    script = analyze_sql(sql, dialect)
    effects = list(script.classification.effects)
    if dialect in _CLIENT_LINE and (line := _CLIENT_LINE[dialect].search(sql)):
        effects.append(Effect(EffectKind.UNKNOWN, None, line.span(), "run a command of the client"))
    if dialect == POSTGRES:
        effects += [
            Effect(EffectKind.UNKNOWN, None, statement.span, "run SQL that a psql variable supplies")
            for statement in script.statements
            if statement.placeholders
        ]
    if not effects:
        effects.append(Effect(EffectKind.READ, None, (0, len(text)), "read the database"))
    return Classification(text, tuple(effects), script.classification.syntax_error)
