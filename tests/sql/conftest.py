from contextlib import ExitStack, closing

import pytest

import executor
from tests.sql.servers import mariadb_server, mysql_server, postgres_server
from tests.sql.stores import SHOP, MysqlStore, PostgresStore, SqliteStore


@pytest.fixture(scope="session")
def postgres_cluster():
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_instance():
    with mariadb_server() as server:
        yield server


@pytest.fixture(scope="session")
def postgres18_cluster():
    with postgres_server(newest=True) as server:
        yield server


@pytest.fixture(scope="session")
def mysql9_instance():
    with mysql_server() as server:
        yield server


@pytest.fixture
def sqlite(project):
    store = SqliteStore(project)
    with closing(store.own):
        yield store


@pytest.fixture
def postgres(postgres_cluster):
    store = PostgresStore(postgres_cluster)
    with closing(store.own):
        yield store


@pytest.fixture
def mysql(mariadb_instance):
    store = MysqlStore(mariadb_instance)
    with closing(store.own):
        yield store


@pytest.fixture
def postgres18(postgres18_cluster):
    store = PostgresStore(postgres18_cluster)
    with closing(store.own):
        yield store


@pytest.fixture
def mysql9(mysql9_instance):
    store = MysqlStore(mysql9_instance)
    with closing(store.own):
        yield store


@pytest.fixture(params=["postgres", "postgres18"])
def each_postgres(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["mysql", "mysql9"])
def each_mysql(request):
    """MariaDB, and MySQL itself."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
def shop(request):
    store = request.getfixturevalue(request.param)
    store.script(SHOP)
    return store


@pytest.fixture
def connect(policy_file):
    """Opens databases, and closes them. `settings` is the text of a policy file."""
    with ExitStack() as stack:

        def open_(url, policy="default", settings=None, runtime="bubblewrap", **options):
            if settings is not None:
                policy = policy_file(f'version = 1\nextends = "{policy}"\n{settings}')
            return stack.enter_context(executor.Database(url, policy, runtime, **options))

        yield open_
