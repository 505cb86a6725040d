"""What the login can do beyond its database, counting every role that it may become."""

from executor.model.verification import Status, Verification
from executor.sql.engine import role_check
from executor.sql.postgres.lookups import ONLY_THE_CATALOGUE
from executor.sql.postgres.session import PostgresSession, Prepared

_ADMINISTRATION = "server administration"
_NAMES = (
    "superuser",
    _ADMINISTRATION,
    "server files",
    "server programs",
    "foreign servers",
    "dangerous extensions",
    "a superuser's functions",
)
# An extension's compiled function that only reads is no way out, even as its owner: PostGIS has such.
_EXCESS = Prepared("""
WITH mine AS MATERIALIZED (SELECT * FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER')),
callable AS MATERIALIZED (
  SELECT p.proname, p.probin, p.prosecdef AND NOT (p.probin IS NOT NULL AND p.provolatile <> 'v' AND EXISTS (
      SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e' OFFSET 0))
    AS prosecdef, p.proowner, l.lanname, l.lanpltrusted
  FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
  WHERE p.oid >= 16384
    AND (p.prosecdef OR NOT l.lanpltrusted AND p.provolatile = 'v' OR l.lanispl AND NOT l.lanpltrusted)
    AND p.prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
    AND EXISTS (SELECT FROM mine WHERE has_function_privilege(mine.oid, p.oid, 'EXECUTE')))
SELECT
  (SELECT 'it is, or can become, ' || min(rolname::text) FROM mine WHERE rolsuper),
  (SELECT 'it can create roles or databases, replicate, or stop sessions, as ' || min(rolname::text) FROM mine
   WHERE rolcreaterole OR rolcreatedb OR rolreplication OR rolname = 'pg_signal_backend'),
  coalesce(
    (SELECT 'it has ' || min(rolname::text) FROM mine
     WHERE rolname IN ('pg_read_server_files', 'pg_write_server_files')),
    (SELECT 'it can call ' || min(proname::text) FROM pg_proc p, mine
     WHERE proname IN ('lo_export', 'lo_import', 'pg_read_file', 'pg_read_binary_file', 'pg_ls_dir', 'pg_stat_file')
       AND has_function_privilege(mine.oid, p.oid, 'EXECUTE'))),
  (SELECT 'it has ' || min(rolname::text) FROM mine WHERE rolname = 'pg_execute_server_program'),
  (SELECT 'it can use ' || min(name::text) FROM mine, LATERAL (
     SELECT srvname FROM pg_foreign_server s WHERE has_server_privilege(mine.oid, s.oid, 'USAGE')
     UNION ALL SELECT fdwname FROM pg_foreign_data_wrapper w
       WHERE has_foreign_data_wrapper_privilege(mine.oid, w.oid, 'USAGE')
     UNION ALL SELECT ftrelid::regclass::name FROM pg_foreign_table
       WHERE has_any_column_privilege(mine.oid, ftrelid, 'SELECT, INSERT, UPDATE')
         OR has_table_privilege(mine.oid, ftrelid, 'DELETE, TRUNCATE')) AS usable(name)),
  (SELECT 'it can call ' || min(proname::text) FROM callable
   WHERE NOT lanpltrusted AND lanname NOT IN ('c', 'internal')
     OR probin ~ '/(dblink|adminpack|http|pg_net|pg_cron|pg_background|pg_curl|aws_[a-z0-9_]+|orafce)[-.0-9]*$'),
  (SELECT 'it can call ' || min(proname::text) || ', which runs as a superuser'
   FROM callable JOIN pg_roles owner ON owner.oid = proowner WHERE prosecdef AND owner.rolsuper)
""")


def verify_role(session: PostgresSession) -> Verification:
    (excesses,) = session.load(session.send(ONLY_THE_CATALOGUE, _EXCESS)[-1])
    return Verification("postgres", "host", tuple(map(role_check, _NAMES, excesses)))


def contains_functions(verification: Verification) -> bool:
    """Whether a function whose source shows no harm may run with no question.

    The owner that a managed service gives can create roles and databases, which reaches no file, program or host.
    """
    return all(
        check.status is Status.PASSED or check.name == _ADMINISTRATION for check in verification.checks
    )
