"""What a manifest of format 1 says about created and dropped relations."""

from typing import Any

from executor.model.errors import UndoConflict
from executor.sql.postgres.migration.contents import Chunks, stage
from executor.sql.postgres.session import EXACT_TEXT, PostgresSession

_FINGERPRINT = """
SELECT concat(pg_get_viewdef(c.oid), pg_get_indexdef(c.oid),
  ARRAY(SELECT attname || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
  ARRAY(SELECT DISTINCT pg_describe_object(classid, objid, 0) FROM pg_depend
        WHERE refclassid = 'pg_class'::regclass AND refobjid = c.oid AND deptype <> 'i' ORDER BY 1))
FROM pg_class c WHERE c.oid = to_regclass($1)
"""
_WIDTH = "SELECT count(*) FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped"


def from_version_1(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """Two steps, in the order of the action. The step of the manifest's rows goes between them."""
    statements = sorted(each for table in manifest["dropped"] for each in table["statements"])
    bare_tables = [text for stage_number, _, text in statements if stage_number == 1]
    the_rest = [text for stage_number, _, text in statements if stage_number > 1]
    common = {"search_path": manifest["search_path"], "changes": []}
    return [
        {**common, "created": [], "statements": the_rest},
        {**common, "created": manifest["created"], "statements": bare_tables},
    ]


def undo_converted(session: PostgresSession, step: dict[str, Any], chunks: Chunks) -> None:
    session.send(EXACT_TEXT, ("SELECT set_config('search_path', $1, true)", step["search_path"]))
    for relation in step["created"]:
        name, label = relation["name"], relation["label"]
        if relation["kind"] == "TABLE" and session.value("SELECT to_regclass($1)", name):
            session.send(f"LOCK TABLE {name}")
        if session.rows(_FINGERPRINT, name) != [(relation["fingerprint"],)]:
            raise UndoConflict(
                f"{label} was altered or dropped later, or something now depends on it", (label,)
            )
        if relation["kind"] == "TABLE":
            now = f'SELECT ROW(t.*)::text COLLATE "C" FROM ONLY {name} t'
            fields = [f"f{at}" for at in range(session.value(_WIDTH, name))]
            with stage(session, chunks(relation["new"]), fields) as staged:
                kept = f'SELECT ROW(t.*)::text COLLATE "C" FROM {staged} t'
                differing = f"({now} EXCEPT ALL {kept}) UNION ALL ({kept} EXCEPT ALL {now})"
                if session.rows(f"{differing} LIMIT 1"):
                    raise UndoConflict(f"{label} has rows that were changed later", (label,))
    for kind in ("VIEW", "INDEX", "TABLE"):
        if names := [relation["name"] for relation in step["created"] if relation["kind"] == kind]:
            session.send(f"DROP {kind} {', '.join(names)} RESTRICT")
    if step["statements"]:
        session.send(*step["statements"])
