"""Throwaway PostgreSQL, pgbouncer, MariaDB and MySQL servers, each on a unix socket in a scratch folder."""

import glob
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pymysql
from pymysql.constants import CLIENT

_SYSTEM_PATH = os.pathsep.join(
    [os.environ["PATH"], "/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]
)
# Where scripts/lib/databases.sh puts conda-forge's servers. They run as `nobody`, who cannot enter root's home.
_CACHE = Path(
    "/var/cache" if os.geteuid() == 0 else os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache",
    "contained-executor",
)


def program(name, folder=None):
    path = shutil.which(name, path=folder or _SYSTEM_PATH)
    assert path, f"{name} is not installed; scripts/test installs it"
    return path


@contextmanager
def _scratch():
    """A folder, and how to start programs as its owner. No server runs as root."""
    folder = tempfile.mkdtemp(prefix="executor-sql-", dir="/var/tmp")
    identity = {}
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    try:
        yield folder, {"cwd": folder, **identity}
    finally:
        shutil.rmtree(folder)


@contextmanager
def _serving(command, options, connect, stop_signal):
    with open(f"{options['cwd']}/log", "w+") as log:
        # It must not outlive a test run that is killed.
        command = [program("setpriv"), "--pdeathsig", stop_signal.name.removeprefix("SIG"), *command]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    connect().close()
                    break
                except (psycopg.OperationalError, pymysql.OperationalError):
                    log.seek(0)
                    assert process.poll() is None and time.monotonic() < deadline, log.read()
                    time.sleep(0.05)
            yield
        finally:
            process.send_signal(stop_signal)
            process.wait()


class PostgresServer:
    """`programs` is the folder of its pg_dump, psql and pgbench."""

    def __init__(self, folder, programs):
        self.folder, self.programs = folder, programs

    def url(self, user, database, password=""):
        return f"postgresql://{user}{password and ':'}{password}@/{database}?host={self.folder}"

    def connect(self, user="su", database="postgres"):
        return psycopg.connect(self.url(user, database), autocommit=True)


class MysqlServer:
    def __init__(self, folder):
        self.folder = folder

    def url(self, user, database, password=""):
        return f"mysql://{user}{password and ':'}{password}@localhost/{database}?unix_socket={self.folder}/socket"

    def connect(self, database=None):
        return pymysql.connect(
            unix_socket=f"{self.folder}/socket",
            user="root",
            database=database,
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
        )


@contextmanager
def postgres_server(durable=False, newest=False):
    """The system's PostgreSQL, or version 18 with pgvector.

    Its superuser is `su`. Only roles whose names start with `agent` need their password.
    """
    programs = Path(program("initdb", _CACHE / "postgres/bin" if newest else None)).resolve().parent
    with _scratch() as (folder, options):
        initdb = [programs / "initdb", "-Ddata", "-Usu", "-Atrust", "-EUTF8", "--no-locale", "-N"]
        subprocess.run(initdb, check=True, capture_output=True, **options)
        with open(f"{folder}/data/pg_hba.conf", "w") as rules:
            rules.write("local all agent_reader,agent_writer scram-sha-256\nlocal all all trust\n")
        settings = ["listen_addresses=", "max_prepared_transactions=2", f"fsync={'on' if durable else 'off'}"]
        command = [programs / "postgres", "-Ddata", "-k", folder, *(f"--{setting}" for setting in settings)]
        server = PostgresServer(folder, programs)
        with _serving(command, options, server.connect, signal.SIGQUIT):
            yield server


@contextmanager
def pgbouncer(server, database, user="owner"):
    """The URL of a database through a pool that hands out connections by transaction."""
    with _scratch() as (folder, options):
        Path(folder, "users").write_text(f'"{user}" ""\n')
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n{database} = host={server.folder}\n"
            f"[pgbouncer]\nlisten_addr =\nlisten_port = 6432\nunix_socket_dir = {folder}\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
        )
        for name in ("users", "pgbouncer.ini"):
            Path(folder, name).chmod(0o644)
        url = f"postgresql://{user}@/{database}?host={folder}&port=6432"
        command = [program("pgbouncer"), "pgbouncer.ini"]
        with _serving(command, options, lambda: psycopg.connect(url), signal.SIGKILL):
            yield url


@contextmanager
def mysql_server():
    mysqld = program("mysqld", _CACHE / "mysql/bin")
    with _scratch() as (folder, options):
        common = [mysqld, "--no-defaults", f"--datadir={folder}/data", f"--tmpdir={folder}", "--skip-log-bin"]
        common += ["--innodb-flush-method=nosync", "--innodb-flush-log-at-trx-commit=0", "--loose-mysqlx=OFF"]
        common += ["--innodb-doublewrite=OFF", "--innodb-redo-log-capacity=8M", "--performance-schema=OFF"]
        subprocess.run([*common, "--initialize-insecure"], check=True, capture_output=True, **options)
        server = MysqlServer(folder)
        command = [*common, "--skip-networking", f"--socket={folder}/socket"]
        with _serving(command, options, server.connect, signal.SIGKILL):
            yield server


@contextmanager
def mariadb_server():
    with _scratch() as (folder, options):
        common = [
            "--no-defaults",
            f"--datadir={folder}/data",
            f"--tmpdir={folder}",
            "--innodb-log-file-size=8M",
        ]
        common += ["--innodb-flush-method=nosync", "--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"]
        install = [
            program("mariadb-install-db"),
            *common,
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
        ]
        subprocess.run(install, check=True, capture_output=True, **options)
        command = [program("mariadbd"), *common, "--skip-networking", f"--socket={folder}/socket"]
        server = MysqlServer(folder)
        with _serving(command, options, server.connect, signal.SIGKILL):
            yield server
