"""Debian 13 under QEMU. It has no network: one SSH connection runs over a virtual serial port."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "contained-executor-tests", "vm")
PYTHON = "3.13"
TEST_PACKAGES = ("hypothesis", "psutil", "pytest", "pytest-timeout", "pyyaml", "uv")
SOURCE = ("executor", "images", "policies", "tests", "pyproject.toml")
BOOT_SECONDS = 900


def as_root(*command: object) -> list[str]:
    return [*(["sudo"] if os.geteuid() else []), *map(str, command)]


def built(size: str) -> Path:
    """The folder with the machine's disk, which is built again when what it is made from changes."""
    recipe = [HERE / "build.sh", *sorted(HERE.glob("files/**/*")), ROOT / "images/packages.txt"]
    dependencies = re.search(r"(?ms)^dependencies = .*?^\]", (ROOT / "pyproject.toml").read_text())[0]
    digest = hashlib.sha256(repr((dependencies, TEST_PACKAGES)).encode())
    for path in filter(Path.is_file, recipe):
        digest.update(path.read_bytes())
    folder = CACHE / f"{size}-{digest.hexdigest()[:12]}"
    if (folder / "done").exists():
        return folder
    print(f"Building the virtual machine in {folder}", flush=True)
    for stale in CACHE.glob(f"{size}-*"):
        subprocess.run(as_root("rm", "-rf", "--one-file-system", stale), check=True)
    folder.mkdir(parents=True)
    install = [sys.executable, "-m", "uv", "pip", "install", "--target", folder / "packages"]
    install += ["--python-version", PYTHON, "-r", ROOT / "pyproject.toml", *TEST_PACKAGES]
    with open(folder / "build.log", "w") as log:
        for command in (install, as_root("bash", HERE / "build.sh", folder, size, folder / "packages")):
            if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode:
                sys.exit(f"{tail(folder / 'build.log')}\nThe virtual machine could not be built.")
    shutil.rmtree(folder / "packages")
    (folder / "done").touch()
    return folder


def tail(path: Path) -> str:
    return "\n".join(path.read_text(errors="replace").splitlines()[-30:])


def has_kvm() -> bool:
    has_extension = re.search(r"(?m)^flags.*\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return bool(has_extension) and os.access("/dev/kvm", os.R_OK | os.W_OK)


class Machine:
    """`state` holds its control socket and its console's output. What it writes to its disk is thrown away."""

    def __init__(self, image: Path, state: Path) -> None:
        self.image, self.state = image, state
        self._ssh = ["ssh", "-F", "none", "-S", str(state / "control"), "-o", "BatchMode=yes"]

    def ensure_running(self, kernel_options: str) -> bool:
        """Whether it had to boot. One that was kept running serves, if it is the same in all."""
        self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        identity = f"image={self.image.name} {kernel_options}".strip()
        if self.run("cat /proc/cmdline", capture_output=True).stdout.strip().endswith(identity):
            return False
        self.stop()
        self._boot(identity)
        return True

    def _boot(self, kernel_options: str) -> None:
        """QEMU is the connection's transport, so the two end together."""
        emulated = "-accel tcg,thread=multi -cpu qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt"
        qemu = ["qemu-system-x86_64", *("-accel kvm -cpu host" if has_kvm() else emulated).split()]
        qemu += shlex.split("-machine q35 -smp 2 -m 4096 -nic none -nodefaults -display none -no-reboot")
        qemu += shlex.split(
            "-device virtio-rng-pci -device virtio-serial-pci -chardev stdio,id=ssh,signal=off"
        )
        qemu += ["-device", "virtserialport,chardev=ssh,name=ssh", "-serial", f"file:{self.state}/console"]
        qemu += ["-drive", f"file={self.image}/disk,format=raw,if=virtio,snapshot=on,cache=unsafe"]
        qemu += ["-kernel", f"{self.image}/kernel", "-initrd", f"{self.image}/initrd", "-append"]
        qemu += [
            f"root=/dev/vda rw console=ttyS0 quiet panic=-1 no_timer_check mitigations=off {kernel_options}"
        ]
        options = (
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            f"ConnectTimeout={BOOT_SECONDS}",
        )
        options += (f"ProxyCommand={shlex.join(qemu).replace('%', '%%')}",)
        command = [*self._ssh, "-MNf", *(f"-o{option}" for option in options), "tester@vm"]
        with open(self.state / "console", "w"), open(self.state / "ssh.log", "w") as log:
            failed = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode
        if failed:
            logs = "\n".join(tail(self.state / name) for name in ("console", "ssh.log"))
            sys.exit(f"{logs}\nThe virtual machine did not boot.")

    def stop(self) -> None:
        subprocess.run([*self._ssh, "-O", "exit", "vm"], capture_output=True)
        (self.state / "control").unlink(missing_ok=True)

    def command(self, script: str) -> list[str]:
        """Runs `script` in the login session of an ordinary user."""
        setting = "export PATH=/opt/venv/bin:$PATH:/usr/sbin LANG=C.UTF-8 EXECUTOR_IMAGE_BASE=bootstrap\n"
        setting += "cd checkout 2>/dev/null; set -e\n"
        # Should the machine be gone, ssh must not look for a host of that name.
        return [*self._ssh, "-oProxyCommand=false", "tester@vm", setting + script]

    def run(self, script: str, **options: object) -> subprocess.CompletedProcess[str]:
        return subprocess.run(self.command(script), **{"stdin": subprocess.DEVNULL, "text": True, **options})

    def send_checkout(self) -> None:
        """With byte code, which the machine's own Python compiles out here at full speed."""
        usr = self.image / "python/usr"
        libraries = usr / "lib/x86_64-linux-gnu"
        python = [
            libraries / "ld-linux-x86-64.so.2",
            "--library-path",
            libraries,
            usr / f"bin/python{PYTHON}",
        ]
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as archive:
            for name in SOURCE:
                if (ROOT / name).is_dir():
                    shutil.copytree(
                        ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__")
                    )
                else:
                    shutil.copy2(ROOT / name, folder)
            compile_all = [*python, "-m", "compileall", "-q", f"{folder}/executor"]
            subprocess.run(compile_all, env={"PYTHONHOME": str(usr)}, check=True)
            with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
                tar.add(folder, "checkout")
            archive.seek(0)
            # pytest's byte code of the tests stays.
            clear = "cd; [ ! -d checkout ] || find checkout -name '*.py' -delete"
            self.run(f"{clear}; tar -x", stdin=archive, check=True)
