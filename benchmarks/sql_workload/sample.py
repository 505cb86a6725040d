"""A small history and a few queries, written for this project, for a run without recordings."""

from collections.abc import Callable
from contextlib import closing

from benchmarks.sql_workload.drivers.recorder import Recorder
from benchmarks.sql_workload.seeding import seeded
from benchmarks.sql_workload.steps import Recording
from benchmarks.sql_workload.targets import Target

_MIGRATIONS = {
    "initial": [
        "CREATE TABLE authors (id integer NOT NULL PRIMARY KEY, name varchar(40) NOT NULL, fax varchar(20))",
        "CREATE TABLE posts (id integer NOT NULL PRIMARY KEY, author integer NOT NULL, title varchar(80), "
        "FOREIGN KEY (author) REFERENCES authors (id) ON DELETE CASCADE)",
    ],
    "views": [
        "ALTER TABLE posts ADD COLUMN views integer NOT NULL DEFAULT 0",
        "UPDATE posts SET views = 1",
        "CREATE INDEX posts_views ON posts (views)",
    ],
    "tidy": ["ALTER TABLE authors DROP COLUMN fax", "ALTER TABLE posts RENAME COLUMN title TO headline"],
}
_QUERIES = [
    ("INSERT INTO authors VALUES (%s, %s), (%s, %s)", [1, "Ada", 2, "Bo"]),
    ("INSERT INTO posts (id, author, headline) VALUES (%s, %s, %s)", [1, 1, "100% true"]),
    (
        "SELECT name, count(*) FROM authors a JOIN posts p ON p.author = a.id WHERE views < %s GROUP BY name",
        [9],
    ),
    ("UPDATE posts SET views = views + 1 WHERE headline LIKE '100%%' AND id = %s", [1]),
    ("DELETE FROM authors WHERE id = %s", [1]),
]


def sample(engine: str, new_target: Callable[[], Target]) -> Recording:
    recorder = Recorder(engine)
    for name, statements in _MIGRATIONS.items():
        for sql in statements:
            recorder.add(sql)
        recorder.end_migration(name)
    for query in _QUERIES:
        recorder.add_formatted(*query)
    recorder.end_queries("blog")
    with closing(new_target()) as target:
        return Recording(seeded(recorder.recording.migrations, target)[0], recorder.recording.queries)
