"""What the login can do beyond its database, by its grants and those of the roles that it may take."""

import re

from executor.model.verification import Verification
from executor.sql.engine import NotCaptured, StatementFailed, role_check
from executor.sql.mysql.session import MysqlSession

_GRANT = re.compile(
    r"GRANT (?P<what>.+?) ON (?:(?:FUNCTION|PROCEDURE|PACKAGE(?: BODY)?) )?(?P<where>\*|`(?:[^`]|``)+`)\."
)
_FOREIGN_ENGINES = ("FEDERATED", "CONNECT", "SPIDER", "S3")


def _grants(session: MysqlSession) -> list[str]:
    """No grant may be shown whole: one may hold a password's hash."""
    return [grant for (grant,) in session.rows("SHOW GRANTS")]


def _database_of(grant: re.Match[str]) -> str:
    return grant["where"][1:-1].replace("``", "`").replace("\\", "")


def _covers(grant: re.Match[str], database: str) -> bool:
    """A database's name in a grant is a pattern, as for LIKE."""
    wildcards = {"%": ".*", "_": "."}
    pieces = re.findall(r"\\?.", grant["where"][1:-1].replace("``", "`"), re.DOTALL)
    pattern = "".join(wildcards.get(piece) or re.escape(piece[-1]) for piece in pieces)
    return grant["where"] == "*" or bool(re.fullmatch(pattern, database, re.DOTALL))


class Privileges:
    """Those that the login has on whole databases."""

    def __init__(self, session: MysqlSession) -> None:
        self._grants = [grant for grant in map(_GRANT.match, _grants(session)) if grant]

    def lacks(self, database: str | None, *wanted: str) -> str | None:
        """The first of these that it does not have on all of the database. With None, on the whole server."""
        held = {
            privilege.strip()
            for grant in self._grants
            if grant.string.startswith("*", grant.end())
            and (grant["where"] == "*" if database is None else _covers(grant, database))
            for privilege in grant["what"].split(",")
        }
        return None if "ALL PRIVILEGES" in held else next((name for name in wanted if name not in held), None)

    def require(self, database: str, *wanted: str) -> None:
        if missing := self.lacks(database, *wanted):
            raise NotCaptured(f"undo needs the {missing} privilege on all of {database}")


def _first(session: MysqlSession, text: str, *values: object) -> str | None:
    try:
        return next((row[0] for row in session.rows(text, *values)), None)
    except StatementFailed:
        return None


def verify_role(session: MysqlSession, database: str) -> Verification:
    everywhere, elsewhere, roles = set[str](), set[str](), False
    for grant in _grants(session):
        if found := _GRANT.match(grant):
            where = _database_of(found)
            if found["where"] == "*":
                everywhere |= set(found["what"].split(", ")) - {"USAGE"}
            elif where != database:
                elsewhere.add(where)
        elif grant.startswith("GRANT "):
            roles = True
    files = everywhere & {"FILE", "ALL PRIVILEGES"}
    engine = _first(
        session,
        "SELECT engine FROM information_schema.engines WHERE engine IN %s AND support IN ('YES', 'DEFAULT')",
        _FOREIGN_ENGINES,
    )
    function = _first(session, "SELECT name FROM mysql.func")
    excesses = {
        "server administration": everywhere and f"it has {min(everywhere)} on every database",
        "server files": files and f"it has {min(files)}",
        "other databases": elsewhere and f"it has privileges on {min(elsewhere)}",
        "other roles": roles and "it can take a role, or act as another user",
        "foreign servers": engine and f"the server has the {engine} engine",
        "dangerous extensions": function and f"the server has the loadable function {function}",
    }
    return Verification(
        "mysql", "host", tuple(role_check(name, excess or None) for name, excess in excesses.items())
    )
