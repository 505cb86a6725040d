"""Transactions, settings and pragmas."""

from executor.classify.sql.calls import find_calls
from executor.classify.sql.dialects import MYSQL, POSTGRES
from executor.classify.sql.findings import Findings
from executor.classify.sql.tokens import NAME, STRING, VARIABLE, SqlTokens, words
from executor.model.effects import EffectKind
from executor.model.sql import StatementKind

_TRANSACTION_WORDS = words("""
    , and chain committed consistent deferrable deferred exclusive immediate isolation level no not only read
    release repeatable serializable snapshot tran transaction uncommitted with work write
""")
_COMMANDS = {"start": "BEGIN", "end": "COMMIT", "abort": "ROLLBACK"}
_SCOPES = words("session local")
_SERVER_SCOPES = words("global persist persist_only")
_IDENTITY = words("role authorization session_authorization password")
# After one of these, the server would not read later text as it is read here.
_CHANGES_READING = words("""
    backslash_quote character character_set_client charset client_encoding names sql_mode standard_conforming_strings
""")
_UTF8 = words("utf8 utf8mb4 utf-8")

_LISTING_PRAGMAS = words("""
    collation_list compile_options data_version database_list foreign_key_check foreign_key_list freelist_count
    function_list index_info index_list index_xinfo integrity_check module_list page_count pragma_list quick_check
    table_info table_list table_xinfo
""")
_STORED_PRAGMAS = words("""
    application_id auto_vacuum default_cache_size encoding journal_mode page_size schema_version user_version
""")
_CONNECTION_PRAGMAS = words("""
    analysis_limit automatic_index busy_timeout cache_size cache_spill case_sensitive_like cell_size_check
    checkpoint_fullfsync defer_foreign_keys foreign_keys fullfsync hard_heap_limit ignore_check_constraints
    journal_size_limit legacy_alter_table locking_mode max_page_count mmap_size query_only read_uncommitted
    recursive_triggers reverse_unordered_selects secure_delete soft_heap_limit synchronous temp_store threads
    trusted_schema wal_autocheckpoint
""")
_MAINTENANCE_PRAGMAS = words("incremental_vacuum optimize shrink_memory wal_checkpoint")
_NOT_IN_TRANSACTION = words(
    "auto_vacuum foreign_keys journal_mode page_size synchronous temp_store wal_checkpoint"
)


def transaction(tokens: SqlTokens, found: Findings) -> None:
    """BEGIN, COMMIT and ROLLBACK. Whether they pair up is a matter for the whole script."""
    keys = tokens.keys
    rest = tokens.skip_any(1, _TRANSACTION_WORDS)
    found.kind = StatementKind.TRANSACTION
    found.command = _COMMANDS.get(keys[0], found.command)
    if keys[0] == "rollback" and keys[rest] == "to":
        found.command = "ROLLBACK TO"
        found.savepoint = _savepoint_name(tokens)
    elif keys[1] == "prepared":
        found.command += " PREPARED"
        found.outside_transaction = True
        found.add(EffectKind.CONTROL, "settle a prepared transaction, whatever it holds")
    elif rest < tokens.count or (keys[0] == "start" and keys[1] != "transaction"):
        found.commits = True
        found.opaque("run a block or a command that no rule covers")
    else:
        found.commits = found.command != "BEGIN" or tokens.dialect == MYSQL
        if tokens.has("and", "chain"):
            found.command += " AND CHAIN"


def savepoint(tokens: SqlTokens, found: Findings) -> None:
    found.kind = StatementKind.TRANSACTION
    if not 2 <= tokens.count <= 3:
        found.malformed(f"{found.command} takes one name")
    else:
        found.savepoint = _savepoint_name(tokens)


def _savepoint_name(tokens: SqlTokens) -> str:
    name = tokens.name(tokens.count - 1)
    return name.lower() if tokens.dialect == MYSQL else name


def setting(tokens: SqlTokens, found: Findings) -> None:
    found.session("change a setting of the connection")
    if tokens.count < 2:
        found.malformed(f"{found.command} names no setting")
    elif tokens.dialect == POSTGRES:
        _check_setting(tokens.slice(1), found)
    elif tokens.keys[0] == "reset" or not tokens.native:
        found.commits = True
        found.opaque("change state of the server that no rule covers")
    else:
        for item in tokens.items(1):
            _check_setting(item, found)
        find_calls(tokens, found)


def _check_setting(item: SqlTokens, found: Findings) -> None:
    index = item.skip(item.skip_any(0, _SCOPES), "default")
    if index >= item.count:
        return
    if item.keys[index] == VARIABLE:
        source = item.source(index).lower()
        if not source.startswith("@@"):
            return
        scope, _, name = source[2:].rpartition(".")
        if not name and item.keys[index + 1] in (NAME, STRING):
            name = item.name(index + 1).lower()
    else:
        scope, name = item.keys[index], item.name(index).lower()
    if scope in _SERVER_SCOPES:
        found.kind = StatementKind.UTILITY
        found.add(EffectKind.CONTROL, "change a setting of the whole server")
    elif name in _IDENTITY:
        found.commits = name == "password"
        found.privilege("change the connection's role or a password")
    elif name == "autocommit":
        found.commits = True
    elif name in _CHANGES_READING:
        value = item.name(item.count - 1).lower()
        if value not in _UTF8 and (name, value) != ("standard_conforming_strings", "on"):
            found.add(EffectKind.UNKNOWN, "change how the server reads the statements that follow")


def pragma(tokens: SqlTokens, found: Findings) -> None:
    named, rest = tokens.table(1)
    if named is None:
        found.malformed("PRAGMA names nothing")
        return
    name = named.name
    if name in _LISTING_PRAGMAS:
        return
    if rest == tokens.count and (name in _STORED_PRAGMAS or name in _CONNECTION_PRAGMAS):
        return
    found.kind = StatementKind.UTILITY
    found.outside_transaction = name in _NOT_IN_TRANSACTION
    if name in _MAINTENANCE_PRAGMAS:
        found.add(EffectKind.CHANGE, "reorganize the database's file")
    elif name in _STORED_PRAGMAS:
        found.add(EffectKind.OVERWRITE, f"replace the database's {name}")
    elif name in _CONNECTION_PRAGMAS:
        found.session(f"change {name} for the connection")
    else:
        found.opaque(f"run PRAGMA {name}, which no rule covers")
