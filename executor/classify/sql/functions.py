"""What is known about built-in functions. The pure ones are listed in pure/; any other name is unknown."""

from functools import cache
from pathlib import Path

from executor.classify.sql.dialects import MYSQL, NATIVE, POSTGRES, SQLITE
from executor.model.effects import EffectKind


@cache
def pure_functions(dialect: str) -> frozenset[str]:
    path = Path(__file__).with_name("pure") / f"{dialect if dialect in NATIVE else 'other'}.txt"
    lines = path.read_text(encoding="utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())


def _table(*rows: tuple[EffectKind, str, str]) -> dict[str, tuple[EffectKind, str]]:
    return {name: (kind, reason) for kind, reason, names in rows for name in names.split()}


KNOWN_EFFECTS = {
    POSTGRES: _table(
        (EffectKind.CHANGE, "advance a sequence", "nextval"),
        (EffectKind.OVERWRITE, "reset a sequence", "setval"),
        (
            EffectKind.CHANGE,
            "change state of the connection",
            "setseed pg_export_snapshot",
        ),
        (EffectKind.CHANGE, "use up a transaction number", "txid_current pg_current_xact_id"),
        (
            EffectKind.CHANGE,
            "hold an advisory lock until the transaction ends",
            """pg_advisory_xact_lock pg_advisory_xact_lock_shared pg_try_advisory_xact_lock
            pg_try_advisory_xact_lock_shared""",
        ),
        (EffectKind.UNKNOWN, "change a setting, which can end read-only mode", "set_config"),
        (EffectKind.UNKNOWN, "hold the connection and its locks", "pg_sleep pg_sleep_for pg_sleep_until"),
        (
            EffectKind.UNKNOWN,
            "run SQL that is hidden in an argument",
            "query_to_xml query_to_xml_and_xmlschema query_to_xmlschema cursor_to_xml ts_stat ts_rewrite crosstab",
        ),
        (EffectKind.CREATE, "create a large object", "lo_creat lo_create lo_from_bytea"),
        (EffectKind.OVERWRITE, "write into a large object", "lo_put lowrite lo_truncate lo_truncate64"),
        (EffectKind.DELETE, "delete a large object", "lo_unlink"),
        (
            EffectKind.FETCH,
            "read files on the server",
            """lo_import pg_read_file pg_read_file_old pg_read_binary_file pg_stat_file pg_ls_dir pg_ls_logdir
            pg_ls_waldir pg_ls_tmpdir pg_ls_archive_statusdir pg_current_logfile pg_logdir_ls""",
        ),
        (
            EffectKind.SEND,
            "write files on the server",
            "lo_export pg_file_write pg_file_rename pg_file_unlink",
        ),
        (
            EffectKind.SEND,
            "run SQL on another connection",
            "dblink dblink_exec dblink_connect dblink_connect_u dblink_open dblink_send_query",
        ),
        (EffectKind.CONTROL, "stop another connection's work", "pg_terminate_backend pg_cancel_backend"),
        (EffectKind.CONTROL, "notify other connections", "pg_notify pg_logical_emit_message"),
        (
            EffectKind.CONTROL,
            "take or release an advisory lock",
            """pg_advisory_lock pg_advisory_lock_shared pg_advisory_unlock pg_advisory_unlock_all
            pg_advisory_unlock_shared pg_try_advisory_lock pg_try_advisory_lock_shared""",
        ),
        (
            EffectKind.CONTROL,
            "control the server",
            """pg_reload_conf pg_rotate_logfile pg_promote pg_switch_wal pg_backup_start pg_backup_stop pg_start_backup
            pg_stop_backup pg_create_restore_point pg_wal_replay_pause pg_wal_replay_resume pg_stat_reset
            pg_stat_reset_shared pg_stat_reset_single_table_counters pg_stat_statements_reset
            pg_create_physical_replication_slot pg_create_logical_replication_slot pg_drop_replication_slot
            pg_copy_physical_replication_slot pg_copy_logical_replication_slot pg_replication_slot_advance
            pg_logical_slot_get_changes pg_logical_slot_get_binary_changes pg_replication_origin_create
            pg_replication_origin_drop pg_replication_origin_advance""",
        ),
    ),
    MYSQL: _table(
        (EffectKind.CHANGE, "advance a sequence", "nextval uuid_short"),
        (EffectKind.OVERWRITE, "reset a sequence", "setval"),
        (EffectKind.CONTROL, "take or release a named lock", "get_lock release_lock release_all_locks"),
        (EffectKind.UNKNOWN, "hold the connection and its locks", "sleep benchmark master_pos_wait"),
        (EffectKind.FETCH, "read a file on the server", "load_file"),
        (EffectKind.SEND, "run a program on the server", "sys_exec sys_eval"),
    ),
    SQLITE: _table(
        (EffectKind.UNKNOWN, "load native code", "load_extension fts3_tokenizer"),
        (EffectKind.FETCH, "read files", "readfile fsdir zipfile"),
        (EffectKind.SEND, "write a file or run a program", "writefile edit"),
    ),
}
