"""SQLAlchemy's dialect suite on the executor's dialects, beside the usual drivers.

    python -m benchmarks.sqlalchemy_suite [--engines sqlite,postgres,mysql] [-k EXPRESSION] [--keep FOLDER]

The suite runs first on the usual driver, and then on the executor, each time on a throwaway database. Only tests that
pass on the first are judged. The policy is the default one, with an approver that says yes, and is counted.
`mysql` is MariaDB; `mysql9` and `postgres18` are the newer servers.
The status is 1 if a test fails that is not in KNOWN.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from tests.sql.servers import mariadb_server, mysql_server, postgres_server
from tests.sql.stores import MysqlStore, PostgresStore

ROOT = Path(__file__).parents[2]
ENGINES = {
    "sqlite": ("pysqlite", None),
    "postgres": ("psycopg", postgres_server),
    "postgres18": ("psycopg", partial(postgres_server, newest=True)),
    "mysql": ("pymysql", mariadb_server),
    "mysql9": ("pymysql", mysql_server),
}
# Why a test fails, by a pattern for its engine, name and error.
KNOWN = {
    r"^mysql.* SequenceTest.*would advance a sequence": "advance a MariaDB sequence inside a transaction",
    r"^mysql.* WindowFunctionTest.*'\? FOLLOWING": "have a parameter where the server takes only a literal",
    r"^mysql.* ComponentReflectionTest\S*temp_table\S*: skipped": "need a temporary table",
    r"ServerSideCursorsTest\.\S+: skipped": "are skipped, since there are no server-side cursors",
    r"NoSuchTableError: user_tmp|no such table: \S*user_tmp": "need a temporary table to outlast its transaction",
}
FILES = {
    "setup.cfg": "[sqla_testing]\nrequirement_cls = benchmarks.sqlalchemy_suite.plugin:Requirements\n"
    "profile_file = profiles.txt\n[db]\n",
    "pytest.ini": "[pytest]\npython_classes = *Test\nfilterwarnings = ignore::pytest.PytestUnknownMarkWarning\n",
    "conftest.py": "import pytest\npytest.register_assert_rewrite('sqlalchemy.testing.assertions')\n"
    "from sqlalchemy.testing.plugin.pytestplugin import *\n"
    "from sqlalchemy.testing.plugin import plugin_base\n"
    "@plugin_base.pre\ndef provision(*_):\n    import benchmarks.sqlalchemy_suite.plugin\n",
    "test_suite.py": "from sqlalchemy.testing.suite import *\n",
}


@contextmanager
def database(engine: str, folder: Path) -> Iterator[str]:
    """With the other schemas that the suite expects."""
    serve = ENGINES[engine][1]
    if serve is None:
        yield f"sqlite:///{folder}/suite.db"
        return
    with serve() as server:
        store = (PostgresStore if engine.startswith("postgres") else MysqlStore)(server)
        with closing(store.own):
            for schema in ("test_schema", "test_schema_2"):
                store.script(f"CREATE SCHEMA {schema}")
                if store.dialect == "mysql":
                    store.script(f"GRANT ALL ON {schema}.* TO {store.name}")
        yield store.url


def run_suite(engine: str, driver: str, folder: Path, selection: str) -> dict[str, str | None]:
    folder.mkdir(parents=True)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "EXECUTOR_HOME": str(folder / "state")}
    with database(engine, folder) as url, open(folder / "log", "w") as log:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "--junitxml=results.xml",
            "-k",
            selection,
        ]
        command += ["--dburi", url.replace("://", f"+{driver}://")]
        status = subprocess.run(command, cwd=folder, env=variables, stdout=log, stderr=log).returncode
    if status > 1:
        sys.exit(f"the suite did not run on {engine}+{driver}:\n{(folder / 'log').read_text()[-3000:]}")
    return read_results(folder)


def read_results(folder: Path) -> dict[str, str | None]:
    """Each test that was not skipped, with its error if it has one."""
    results: dict[str, str | None] = {}
    for case in ElementTree.parse(folder / "results.xml").iter("testcase"):
        if case.find("skipped") is None:
            # The suite adds the driver and the server's version to a class's name.
            group = case.attrib["classname"].split(".")[1].partition("_")[0]
            errors = [each.get("message", "") for each in case if each.tag in ("failure", "error")]
            name = f"{group}.{case.attrib['name']}"
            results[name] = results.get(name) or (" ".join(errors[0].split()) if errors else None)
    return results


def compare(engine: str, folder: Path, selection: str) -> bool:
    usual = run_suite(engine, ENGINES[engine][0], folder / "usual", selection)
    ours = run_suite(engine, "executor", folder / "executor", selection)
    judged = [name for name, error in usual.items() if error is None]
    errors = {name: ours.get(name, "skipped") for name in judged}
    reasons: Counter[str] = Counter()
    unexplained = []
    for name, error in errors.items():
        if error is not None:
            line = f"{engine} {name}: {error}"
            if reason := next((why for pattern, why in KNOWN.items() if re.search(pattern, line)), None):
                reasons[reason] += 1
            else:
                unexplained.append(line[:300])
    questions = folder / "executor/questions"
    asked = len(questions.read_text().splitlines()) if questions.exists() else 0
    passed = list(errors.values()).count(None)
    print(
        f"{engine}: {passed} of the {len(judged)} tests that pass on {ENGINES[engine][0]}, with {asked} questions"
    )
    print(f"  {len(usual) - len(judged):4} fail on the usual driver too, and are not judged")
    for reason, count in reasons.most_common():
        print(f"  {count:4} {reason}")
    for line in unexplained:
        print(f"  FAILED {line}")
    return bool(judged) and not unexplained


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engines", default="sqlite,postgres,mysql", type=lambda names: names.split(","))
    parser.add_argument("-k", default="", help="as for pytest")
    parser.add_argument("--keep", type=Path, help="a new folder for pytest's logs")
    options = parser.parse_args()
    if unknown := set(options.engines) - set(ENGINES):
        parser.error(f"there is no engine {min(unknown)}. There are {', '.join(ENGINES)}.")
    with ExitStack() as stack:
        folder = Path(options.keep or stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        verdicts = [compare(engine, folder / engine, options.k) for engine in options.engines]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
