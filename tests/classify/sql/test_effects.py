"""Each line is `SQL -> all of its effects`, as `kind target`."""

import pytest

from executor import classify_sql
from executor.classify.sql import classify_client_input

EXAMPLES = {
    "postgres": r"""
SELECT * FROM Orders o JOIN "Sales"."Item" i USING (id) -> read orders, read Sales.Item
WITH t AS (SELECT * FROM t), u(a) AS MATERIALIZED (TABLE t) SELECT * FROM u, s.u -> read t, read s.u
WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT n + 1 FROM r) CYCLE n SET c USING p DELETE FROM t -> delete t
SELECT (SELECT 1 FROM x), (WITH x AS (SELECT 1) SELECT * FROM x) -> read x
SELECT count(*) FILTER (WHERE a NOT LIKE ('x')) OVER (PARTITION BY (b)) FROM t -> read t
SELECT now() AT TIME ZONE 'UTC', x::numeric(9, 2), CAST(y AS varchar(3)) FROM generate_series(1, 2) g(x) ->
SELECT extract(year FROM d), substring(s FROM 1 FOR 2), trim(BOTH 'x' FROM s), pg_catalog.lower(s) FROM t -> read t
SELECT a ->> 'b', a ? 'c', a @> '{}', b[1:2], ARRAY[1], point '(1,2)' FROM ONLY t ORDER BY a USING > -> read t
SELECT id, "update", delete FROM t WHERE action IN ('insert into x') -> read t
SELECT a FROM t GROUP BY GROUPING SETS ((a), ()) FETCH FIRST (1) ROWS ONLY -> read t
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY a) FROM t TABLESAMPLE SYSTEM (1) -> read t
SELECT DISTINCT ON (a) wipe(a) FROM t -> unknown wipe, read t
SELECT DISTINCT ON (a) filter(a) FROM t -> unknown filter, read t
SELECT 1 OPERATOR(pg_catalog.+) wipe() -> unknown wipe
SELECT join(1), NOT ilike(2) -> unknown join, unknown ilike
SELECT * FROM wipe(1) AS (a int), LATERAL again() -> unknown wipe, unknown again
SELECT 1 ORDER BY wipe() -> unknown wipe
SELECT extract(year FROM wipe()), 1 IS DISTINCT FROM CASE again() WHEN 1 THEN 1 END -> unknown wipe, unknown again
SELECT "LOWER"('a') -> unknown LOWER
SELECT U&"pg_read_fil\0065"('x') -> fetch, unknown
SELECT U&"l!0061" UESCAPE '!' FROM t -> unknown
SELECT ('s'::regclass).nextval -> change
SELECT * FROM setval('s', 1) -> overwrite
SELECT * FROM t FOR NO KEY UPDATE OF t SKIP LOCKED -> read t, change
SELECT * INTO TEMP n FROM t -> read t, create n
INSERT INTO t AS x (a) SELECT a FROM u ON CONFLICT (a) DO NOTHING -> create t, read u
INSERT INTO t (a) VALUES (1) ON CONFLICT (a) DO UPDATE SET a = 2 RETURNING * -> overwrite t
INSERT INTO t (a[1]) VALUES (1) -> create t
INSERT INTO t SELECT * FROM t -> create t, read t
UPDATE ONLY s.t x SET (a, b) = (1, 2) FROM u WHERE x.a = u.a -> overwrite s.t, read u
WITH d AS (DELETE FROM t RETURNING *) INSERT INTO u SELECT * FROM d -> delete t, create u
WITH t AS (SELECT 1) DELETE FROM t USING u -> delete t, read u
MERGE INTO t USING u ON t.a = u.a WHEN NOT MATCHED THEN INSERT (a) VALUES (1) -> overwrite t, read u
EXPLAIN DELETE FROM t -> read t
EXPLAIN (ANALYZE off) UPDATE t SET a = 1 -> read t
EXPLAIN (COSTS off, "analyze") UPDATE t SET a = 1 -> overwrite t
EXPLAIN (SELECT wipe()) -> unknown wipe
EXPLAIN EXECUTE p -> unknown
CREATE TABLE t (a int DEFAULT f(), b int GENERATED ALWAYS AS (a) STORED) -> create t
CREATE TABLE n AS SELECT wipe() FROM t WITH NO DATA -> create n, read t, unknown wipe
CREATE UNIQUE INDEX CONCURRENTLY i ON t USING btree (lower(a), f(b)) -> create i, read t, unknown f
CREATE OR REPLACE VIEW v AS SELECT 1 -> overwrite v
CREATE FUNCTION f() RETURNS int LANGUAGE c AS 'lib' -> create f, unknown
CREATE EXTENSION dblink -> create dblink, unknown
CREATE SERVER s FOREIGN DATA WRAPPER w -> create s, send
ALTER TABLE t ADD b varchar(9) DEFAULT now() REFERENCES u (a) -> change t
ALTER TABLE t ADD b int DEFAULT wipe() -> change t, unknown wipe
ALTER TABLE IF EXISTS ONLY t RENAME a TO b -> change t
ALTER TABLE t ALTER a TYPE int USING wipe(a) -> overwrite t, unknown wipe
ALTER TABLE t ALTER a DROP NOT NULL, DROP b -> change t, delete t
ALTER TABLE t DISABLE ROW LEVEL SECURITY -> privilege
ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY -> change t
ALTER TABLE t NO FORCE ROW LEVEL SECURITY -> privilege
ALTER TABLE t RENAME owner TO keeper -> change t
ALTER TABLE t ADD b int, OWNER TO r -> change t, privilege
CREATE POLICY p ON t TO r USING (true) -> create p
CREATE EXTENSION IF NOT EXISTS "uuid-ossp" -> create uuid-ossp
CREATE FUNCTION f() RETURNS int SECURITY DEFINER RETURN 1 -> create f, unknown
CREATE FUNCTION f() RETURNS text BEGIN ATOMIC SELECT language FROM t; END -> create f
CREATE SCHEMA s AUTHORIZATION CURRENT_USER -> create s
CREATE SCHEMA s AUTHORIZATION r -> create s, privilege
SET CONSTRAINTS a, b DEFERRED -> change
LOCK t -> change
CALL lower(1) -> unknown lower
EXPLAIN SELECT * FROM t FOR UPDATE -> read t
DO $$BEGIN CREATE TYPE m AS ENUM ('a'); EXCEPTION WHEN duplicate_object THEN null; END$$ -> create m
DO 'BEGIN IF f() THEN DROP TABLE t; ELSE DROP TABLE u; END IF; END' LANGUAGE plpgsql -> unknown f, delete t, delete u
DO $$DECLARE r record; BEGIN FOR r IN SELECT 1 LOOP DELETE FROM t RETURNING a INTO r; END LOOP; END$$ -> delete t
DO $$BEGIN CREATE ROLE r; END$$ -> privilege
DO $$BEGIN CREATE TABLE t (); DELETE FROM u; END$$ -> create t, delete u
DO $$BEGIN PERFORM ('s'::regclass).nextval; END$$ -> change
DO $$BEGIN EXECUTE 'DROP TABLE t'; END$$ -> unknown
DO $$BEGIN TRUNCATE t; END$$ -> unknown
DO $$BEGIN FOR r IN DELETE FROM t RETURNING a LOOP END LOOP; END$$ -> unknown
DO $$BEGIN IF ARRAY[CASE WHEN a THEN b = 1 END] IS NULL THEN DROP TABLE t; END IF; END$$ -> unknown
DO $$BEGIN IF a.then ISNULL = true THEN DROP TABLE t; END IF; END$$ -> unknown
DO LANGUAGE plperl $$BEGIN PERFORM 1; END$$ -> unknown
ALTER SEQUENCE s RESTART -> overwrite s
ALTER SYSTEM SET work_mem = 1 -> control
DROP TABLE IF EXISTS t, s.u CASCADE -> delete t, delete s.u
DROP ROLE r -> privilege, delete r
TRUNCATE t, ONLY u RESTART IDENTITY -> delete t, delete u
GRANT SELECT ON t TO r -> privilege
SET SESSION AUTHORIZATION r -> change, privilege
SET standard_conforming_strings = off -> change, unknown
COPY t (a) TO STDOUT -> read t
COPY t FROM '/f' -> create t, fetch, unknown
COPY (SELECT 1) TO PROGRAM 'x' -> send
DECLARE c CURSOR FOR SELECT wipe() -> change, unknown wipe
BEGIN READ ONLY; SELECT 1; COMMIT ->
COMMIT -> change
SHOW ALL ->
-- nothing ->
SELEC 1 -> unknown
SELECT * FROM -> unknown
SELECT (1 -> unknown
SELECT 1 \! id -> unknown
DELETE FROM t; SELECT 'a -> delete t, unknown
""",
    "mysql": r"""
SELECT IF(a, 1, 2), INSERT(s, 1, 2, 'x'), REPLACE(s, "a", 'b'), CONVERT(a, CHAR(3)) FROM `My`.Orders -> read My.Orders
SELECT GROUP_CONCAT(a ORDER BY b SEPARATOR ","), d + INTERVAL 1 DAY, @@version FROM t USE INDEX (i) -> read t
SELECT * FROM t WHERE MATCH (a) AGAINST ('x') AND b = 'O\'Neil' LIMIT 1, 2 -> read t
SELECT sum (a), 1wipe(), "again"() -> unknown sum, unknown 1wipe, unknown again
SELECT 1e1INTO OUTFILE '/f' -> send
SELECT a INTO @a FROM t LOCK IN SHARE MODE -> read t, change
SELECT @a := 1 -> change
SELECT NEXT VALUE FOR s -> change
SELECT /*+ MAX_EXECUTION_TIME(0) */ 1 -> unknown
SELECT /*+ NO_ICP(t) */ 1 ->
/*!99999 EXPLAIN */ DELETE FROM t -> read t, unknown
SELECT 1 /*!99999 ' */; DELETE FROM t; -- ' */ -> unknown
INSERT IGNORE t SET a = 1 -> create t
INSERT INTO t (a) VALUES (1) ON DUPLICATE KEY UPDATE a = VALUES(a) -> overwrite t
UPDATE t x JOIN u y ON x.a = y.a SET y.b = 1 -> overwrite u, read u
UPDATE t, u SET b = 1 -> overwrite t, overwrite u, read u
DELETE x, y FROM t x JOIN u y ON x.a = y.a JOIN w -> delete t, delete u, read u, read w
DELETE QUICK FROM t ORDER BY a LIMIT 1 -> delete t
CREATE TABLE n SELECT * FROM t -> create n, read t
CREATE OR REPLACE TABLE t (a int) -> overwrite t
CREATE TABLE t (a int) ENGINE=FEDERATED -> create t, unknown
CREATE DEFINER='a'@'b' SQL SECURITY INVOKER VIEW v AS SELECT 1 -> create v
ALTER TABLE t MODIFY a tinyint -> overwrite t
RENAME TABLE a TO b, c TO d -> change a, change c
LOAD DATA LOCAL INFILE 'f' REPLACE INTO TABLE t -> overwrite t, fetch, unknown
SET a = 1, @@GLOBAL.b = 2 -> change, control
SET NAMES gbk -> change, unknown
SET NAMES utf8mb4 -> change
DESCRIBE t -> read t
SHOW CREATE TABLE t ->
""",
    "sqlite": r"""
SELECT strftime('%Y', d), iif(a, 1, 2) FROM [My Table], json_each(j) WHERE a IS NOT ? AND b GLOB ('x') -> read my table
SELECT * FROM pragma_table_info('t') ->
SELECT $a(;DELETE/**/FROM/**/t;) ->
SELECT $a('); DELETE FROM t; --') -> delete t
SELECT writefile('f', 1) -> send
DELETE FROM 'T' -> delete t
INSERT OR IGNORE INTO t VALUES (1) -> create t
WITH x AS (SELECT 1) REPLACE INTO t SELECT * FROM x -> overwrite t
UPDATE OR REPLACE t SET a = 1 -> overwrite t, delete t
EXPLAIN QUERY PLAN DELETE FROM t -> read t
EXPLAIN PRAGMA query_only = 0 -> change
PRAGMA main.table_info(t) ->
PRAGMA user_version ->
PRAGMA writable_schema = 1 -> unknown
CREATE VIRTUAL TABLE f USING fts5(a) -> create f
""",
    "tsql": r"""
SELECT TOP (5) len(a), getdate() FROM dbo.[t] WITH (NOLOCK) ORDER BY a -> read dbo.t
SELECT 1 SHUTDOWN -> unknown
SELECT TOP (1) wipe() -> unknown wipe
UPDATE x SET a = 1 FROM t x -> overwrite t, read t
DROP TABLE t -> delete t
EXEC xp_cmdshell 'dir' -> unknown
""",
    "duckdb": r"""
FROM t -> read t
SELECT * FROM read_csv('f') -> unknown read_csv
""",
    "snowflake": r"""
SELECT a:b::int, iff(a, 1, 2) FROM t QUALIFY row_number() OVER (ORDER BY a) = 1 -> read t
INSERT OVERWRITE INTO t SELECT 1 -> overwrite t
SELECT 1 {# ; DELETE FROM t; #} -> unknown
""",
}


def described(classification):
    return {f"{effect.kind} {effect.target or ''}".strip() for effect in classification.effects}


@pytest.mark.parametrize(
    ("dialect", "line"),
    [(dialect, line) for dialect, lines in EXAMPLES.items() for line in lines.strip().splitlines()],
)
def test_effects(dialect, line):
    text, _, expected = line.rpartition(" ->")
    assert described(classify_sql(text, dialect)) == set(filter(None, expected.strip().split(", ")))


def test_an_effect_points_at_its_cause():
    text = "SELECT 1;\nWITH d AS (DELETE FROM t RETURNING *) SELECT wipe(a) FROM d"
    assert {text[slice(*effect.span)] for effect in classify_sql(text).effects} == {"DELETE FROM t", "wipe"}


def test_only_what_reaches_past_the_database_is_external():
    assert classify_sql("COPY t TO PROGRAM 'x'").scope == "external"
    assert classify_sql("DROP TABLE t").scope == "local"


@pytest.mark.parametrize(
    ("dialect", "text", "verdict"),
    [
        ("postgres", "\\dt+ public.*", "read_only"),
        ("postgres", '\\x\n\\d "User"\nSELECT 1;', "read_only"),
        ("postgres", "\\d `id`", "unknown"),
        ("postgres", "\\dt \\! id", "unknown"),
        ("postgres", "SELECT 'DROP TABLE t' \\gexec", "unknown"),
        ("postgres", "SELECT :code", "unknown"),
        ("mysql", "SHOW TABLES\\G", "read_only"),
        ("mysql", "SELECT 1\\G\nDROP TABLE t", "irreversible"),
        ("mysql", "SHOW TABLES;\nsystem id", "unknown"),
        ("sqlite", ".mode csv\n.schema t\nSELECT 1;", "read_only"),
        ("sqlite", ".shell id", "unknown"),
        ("sqlite", "SELECT 1\ngo\n.shell id", "unknown"),
    ],
)
def test_commands_of_a_client(dialect, text, verdict):
    assert classify_client_input(text, dialect).reversibility == verdict
