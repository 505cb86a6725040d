"""Settings that may last with no question: none changes who may do what, how text is read, or what can be undone."""

from executor.classify.sql.dialects import MYSQL, POSTGRES, SQLITE
from executor.classify.sql.tokens import NAME, NUMBER, STRING, VARIABLE, SqlTokens, words
from executor.model.sql import ISOLATION, READ_ONLY, Setting

_HARMLESS = {
    POSTGRES: words("""
        application_name bytea_output check_function_bodies client_min_messages constraint_exclusion
        cpu_index_tuple_cost cpu_operator_cost cpu_tuple_cost datestyle default_statistics_target
        default_text_search_config effective_cache_size effective_io_concurrency extra_float_digits
        from_collapse_limit geqo geqo_threshold gin_fuzzy_search_limit hash_mem_multiplier
        idle_in_transaction_session_timeout intervalstyle jit jit_above_cost join_collapse_limit lc_monetary
        lc_numeric lc_time lock_timeout maintenance_work_mem max_parallel_maintenance_workers
        max_parallel_workers_per_gather min_parallel_index_scan_size min_parallel_table_scan_size
        parallel_setup_cost parallel_tuple_cost plan_cache_mode random_page_cost search_path seq_page_cost
        statement_timeout timezone transaction_timeout work_mem xmlbinary xmloption
    """),
    MYSQL: words("""
        cte_max_recursion_depth div_precision_increment foreign_key_checks group_concat_max_len
        innodb_lock_wait_timeout join_buffer_size lc_time_names lock_wait_timeout max_execution_time
        max_recursive_iterations max_statement_time optimizer_switch sort_buffer_size sql_notes sql_safe_updates
        time_zone tmp_table_size
    """),
    SQLITE: words("""
        analysis_limit automatic_index busy_timeout cache_size case_sensitive_like defer_foreign_keys foreign_keys
        legacy_alter_table
    """),
}
_HARMLESS_FAMILIES = ("enable_", "hnsw.", "ivfflat.", "pg_trgm.")
# Drivers and dumps set these to what they are anyway.
_AS_THEY_ARE = {
    POSTGRES: {
        "client_encoding": words("utf8 utf-8"),
        "default_table_access_method": words("heap"),
        "default_tablespace": frozenset({""}),
        "default_with_oids": words("false off"),
        "names": words("utf8 utf-8"),
        "standard_conforming_strings": words("on"),
    },
    MYSQL: {"names": words("utf8 utf8mb4"), "sql_auto_is_null": words("0 off")},
    SQLITE: {},
}
_LEVELS = (("serializable",), ("repeatable", "read"), ("read", "committed"), ("read", "uncommitted"))
_LITERALS = frozenset({NAME, NUMBER, STRING, ",", "-"})


def harmless_settings(tokens: SqlTokens) -> tuple[Setting, ...]:
    """What a statement sets, if that is all that it does and each is harmless. For BEGIN, its modes."""
    verb, dialect = tokens.keys[0], tokens.dialect
    found: list[Setting | None] = []
    if verb in ("begin", "start"):
        found += _modes(tokens, 1, lasts=False)
    elif verb == "pragma" and dialect == SQLITE:
        found.append(_pragma(tokens))
    elif verb == "reset" and dialect == POSTGRES:
        found.append(_postgres_reset(tokens))
    elif verb == "set" and dialect in (POSTGRES, MYSQL):
        found += _set(tokens)
    return () if None in found else tuple(filter(None, found))


def _modes(tokens: SqlTokens, start: int, lasts: bool) -> list[Setting]:
    modes = [
        Setting(ISOLATION, " ".join(level).upper(), lasts)
        for level in _LEVELS
        if tokens.find("isolation", "level", *level, start=start) is not None
    ]
    for word, value in (("only", "on"), ("write", None)):
        if tokens.find("read", word, start=start) is not None:
            modes.append(Setting(READ_ONLY, value, lasts))
    return modes


def _set(tokens: SqlTokens) -> list[Setting | None]:
    at = tokens.skip(tokens.skip(1, "session"), "characteristics", "as")
    if tokens.keys[at] == "transaction":
        known = words(", isolation level read only write").union(*_LEVELS)
        is_plain = known.issuperset(tokens.keys[at + 1 : tokens.count])
        return [*_modes(tokens, at, lasts=at > 1)] if is_plain else []
    if tokens.dialect == POSTGRES:
        return [_postgres_set(tokens)]
    return [_mysql_assignment(item) for item in tokens.items(1)]


def _is_harmless(name: str, dialect: str) -> bool:
    return name in _HARMLESS[dialect] or (dialect == POSTGRES and name.startswith(_HARMLESS_FAMILIES))


def _setting(name: str, value: SqlTokens, lasts: bool) -> Setting | None:
    keys = value.keys[: value.count]
    if not keys or not all(key in _LITERALS or key.isidentifier() for key in keys):
        return None
    text = " ".join(map(value.source, range(value.count))).replace(" ,", ",")
    if text.lower().strip("'\"") in _AS_THEY_ARE[value.dialect].get(name, ()):
        return Setting(name, None, lasts)
    # An escape could spell anything, and two words side by side are no literal.
    if "\\" in text or any(item.count != 1 + (item.keys[0] == "-") for item in value.items(0)):
        return None
    if not _is_harmless(name, value.dialect) or (
        name != "search_path" and "," in keys[1:] and name != "datestyle"
    ):
        return None
    # A schema that comes before the catalogue could stand in for its tables and functions.
    if name == "search_path" and "pg_" in text.lower().removeprefix("pg_catalog").replace("pg_temp", ""):
        return None
    return Setting(name, None if keys == ["default"] else text, lasts)


def _postgres_name(tokens: SqlTokens, at: int) -> tuple[str, int]:
    if tokens.at(at, "time", "zone"):
        return "timezone", at + 2
    named, rest = tokens.table(at)
    name = str(named or "").lower()
    return name if name.replace(".", "_").isidentifier() and name.isascii() else "", rest


def _postgres_set(tokens: SqlTokens) -> Setting | None:
    is_local = tokens.keys[1] == "local"
    name, at = _postgres_name(tokens, 1 + (is_local or tokens.keys[1] == "session"))
    if name == "timezone" and tokens.keys[at] == "local" and at + 1 == tokens.count:
        return Setting(name, None, not is_local)
    at += tokens.keys[at] in ("to", "=")
    return _setting("search_path" if name == "schema" else name, tokens.slice(at), not is_local)


def _postgres_reset(tokens: SqlTokens) -> Setting | None:
    name, rest = _postgres_name(tokens, 1)
    return Setting(name, None, True) if rest == tokens.count and _is_harmless(name, POSTGRES) else None


def _mysql_assignment(item: SqlTokens) -> Setting | None:
    at = int(item.keys[0] in ("session", "local"))
    if at >= item.count:
        return None
    name = item.source(at).lower()
    if item.keys[at] == VARIABLE:
        name = name.removeprefix("@@session.").removeprefix("@@local.").removeprefix("@@")
    if name != "names" and item.keys[at + 1] != "=":
        return None
    return _setting(name, item.slice(at + 1 + (name != "names")), True)


def _pragma(tokens: SqlTokens) -> Setting | None:
    if tokens.keys[2] == "=":
        value = tokens.slice(3)
    elif tokens.keys[2] == "(" and tokens.after(2) == tokens.count:
        value = tokens.slice(3, tokens.count - 1)
    else:
        return None
    # SQLite itself switches this one off at each COMMIT.
    return _setting(tokens.keys[1], value, lasts=tokens.keys[1] != "defer_foreign_keys")
