"""Throwaway PostgreSQL and MariaDB servers, each on a unix socket in a scratch folder."""

import glob
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager

import psycopg
import pymysql
from pymysql.constants import CLIENT

_SYSTEM_PATH = os.pathsep.join(
    [os.environ["PATH"], "/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]
)


def program(name):
    path = shutil.which(name, path=_SYSTEM_PATH)
    assert path, f"{name} is not installed; scripts/test installs it"
    return path


@contextmanager
def _scratch():
    """A folder, and how to start programs as its owner. Neither server runs as root."""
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
    def __init__(self, folder):
        self.folder = folder

    def url(self, user, database, password=""):
        return f"postgresql://{user}{password and ':'}{password}@/{database}?host={self.folder}"

    def connect(self, user="su", database="postgres"):
        return psycopg.connect(self.url(user, database), autocommit=True)


class MariadbServer:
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
def postgres_server(durable=False):
    """Its superuser is `su`. Only roles whose names start with `agent` need their password."""
    with _scratch() as (folder, options):
        initdb = [
            program("initdb"),
            "-D",
            "data",
            "-U",
            "su",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "-N",
        ]
        subprocess.run(initdb, check=True, capture_output=True, **options)
        with open(f"{folder}/data/pg_hba.conf", "w") as rules:
            rules.write("local all agent_reader,agent_writer scram-sha-256\nlocal all all trust\n")
        settings = ["listen_addresses=", "max_prepared_transactions=2", f"fsync={'on' if durable else 'off'}"]
        command = [program("postgres"), "-D", "data", "-k", folder, *(f"--{setting}" for setting in settings)]
        server = PostgresServer(folder)
        with _serving(command, options, server.connect, signal.SIGQUIT):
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
        server = MariadbServer(folder)
        with _serving(command, options, server.connect, signal.SIGKILL):
            yield server
