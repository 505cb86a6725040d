"""What a report says of the machine, and what it leaves out so that it can be sent to a stranger."""

import getpass
import os
import platform
import re
import socket
from contextlib import closing, suppress
from importlib import metadata

from executor import ExecutorError
from executor.cli.doctor_advice import in_container, output_of
from executor.guest import files
from executor.runtimes import cgroups, engine, selinux
from executor.secrets.redaction import Redactor, secrets_in_environment
from executor.util.programs import host_program
from executor.util.system import IS_LINUX

# Folders that hold nothing of a person's, so their paths can stay.
_SYSTEM_FOLDERS = "bin|dev|etc|lib|lib64|nix|opt/executor|proc|run|sbin|snap|sys|usr|var/run"
_OTHER_PATH = re.compile(
    rf"(?:(?<![\w/.:<>~-])|(?<=unix://))/(?!(?:{_SYSTEM_FOLDERS})(?![\w.-])|tmp(?![\w./-]))[^\s,;:'\"`)]+"
)
_ADDRESS = re.compile(r"\b(https?|ssh|tcp)://[^\s'\"`]+")


def _system() -> str:
    if not IS_LINUX:
        return f"macOS {platform.mac_ver()[0]}"
    with suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return "Linux"


def _engine() -> str:
    if engine.silence():
        return ""
    with suppress(ExecutorError, OSError), closing(engine.connect()) as api:
        version = api.version()
        parts = version.get("Components") or [{"Name": "Engine", "Version": version.get("Version")}]
        options = [
            option.removeprefix("name=").split(",")[0] for option in api.info().get("SecurityOptions") or ()
        ]
        named = (f"{part['Name']} {part['Version']}".splitlines()[0] for part in parts)
        return f"{', '.join(named)}; {', '.join(options)}"
    return ""


def describe_machine(with_engine: bool) -> dict[str, str]:
    facts = {
        "system": _system() + (", in a container" if in_container() else ""),
        "kernel": f"{platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "user": "ordinary" if os.geteuid() else "root",
    }
    with suppress(metadata.PackageNotFoundError):
        facts = {"executor": metadata.version("contained-executor"), **facts}
    if IS_LINUX:
        bwrap = host_program("bwrap", os.getcwd())
        version = output_of(bwrap, "--version") if bwrap else None
        facts |= {
            "cgroups": "v2" if cgroups.is_version_2() else "v1",
            "security modules": files.read_or_empty("/sys/kernel/security/lsm").decode(),
            "SELinux": selinux.mode() or "",
            "bubblewrap": (version or "").removeprefix("bubblewrap "),
        }
    if with_engine:
        facts["engine"] = _engine()
    return {name: value for name, value in facts.items() if value}


class Anonymizer:
    """Takes out secrets, addresses, the names of the user and the machine, and all but the system's own paths."""

    def __init__(self, *private: str | None) -> None:
        self._redactor = Redactor(secrets_in_environment())
        # These go first and whole, since they may have spaces in them.
        self._private = sorted(
            {os.path.expanduser("~"), os.getcwd(), *filter(None, private)} - {"/"}, key=len
        )
        names = {socket.gethostname()}
        with suppress(OSError, KeyError):
            names.add(getpass.getuser())
        # These say nothing of a person, and are words of the report.
        self._names = names - {"", "root", "user", "localhost", "sandbox", "docker", "executor"}

    def __call__(self, text: str) -> str:
        for private in reversed(self._private):
            text = re.sub(rf"(?<![\w/]){re.escape(private)}(?![\w.-])[^\s,;:'\"`)]*", "<private>", text)
        text = _OTHER_PATH.sub("<private>", _ADDRESS.sub(r"\1://<private>", self._redactor.text(text)))
        for name in self._names:
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<private>", text)
        return text
