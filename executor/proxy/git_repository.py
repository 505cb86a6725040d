"""A repository's remotes and refs, read as plain files: the host's git would obey the workspace's config.

The sandbox can write all of this, so it only ever words a question. The wire decides what an answer covers.
"""

import os
import re
import stat
from functools import cached_property

from executor.model.network import Origin, split_url
from executor.util.paths import is_within

_MAX_FILE_BYTES = 16 << 20
_SECTION = re.compile(r'\[\s*([\w.-]+)(?:\s+"((?:[^"\\]|\\.)*)")?\s*\]')
_SETTING = re.compile(r'([A-Za-z][\w-]*)\s*(?:=\s*((?:"(?:[^"\\]|\\.)*"|\\.|[^"\\#;])*+))?')
_OVER_SSH = re.compile(r"ssh://(?:[^@/]+@)?([\w.-]+)(?::\d+)?/(.*)|(?:[^@/:]+@)?([\w.-]+):(?!//)/?(.*)")
_NAME = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def open_regular(path: str) -> int:
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise OSError(f"{path} is not a regular file")
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)


def repository_url(origin: Origin, path: str) -> str:
    """One spelling for each repository."""
    return f"{origin}{path.rstrip('/').removesuffix('.git').rstrip('/')}"


def web_url(remote: str) -> str | None:
    """A remote's URL without its login. One for ssh is given as https, which the sandbox's git is told to use."""
    if ssh := _OVER_SSH.fullmatch(remote):
        remote = f"https://{ssh[1] or ssh[3]}/{ssh[2] or ssh[4] or ''}"
    place = split_url(re.sub(r"(?<=://)[^/]*@", "", remote, count=1))
    return repository_url(*place) if place and place[0].scheme != "tcp" and "?" not in place[1] else None


class Repository:
    """The repository that `folder` is in. It is empty if there is none within `roots`."""

    def __init__(self, folder: str, roots: tuple[str, ...]) -> None:
        self._roots = roots
        self._own = self.common = ""
        folder = os.path.realpath(folder)
        while self._is_inside(folder) and folder != "/":
            dot_git = f"{folder}/.git"
            pointer = self._read(dot_git).removeprefix("gitdir:").strip()
            for place in (os.path.join(folder, pointer) if pointer else dot_git, folder):
                if self._read(f"{place}/HEAD"):
                    self._own = place
                    self.common = os.path.realpath(
                        os.path.join(place, self._read(f"{place}/commondir").strip())
                    )
                    return
            folder = os.path.dirname(folder)

    def _is_inside(self, path: str) -> bool:
        return any(is_within(path, root) for root in self._roots)

    def _read(self, path: str) -> str:
        try:
            if not self._is_inside(real := os.path.realpath(path)):
                return ""
            with open(open_regular(real), encoding="utf-8-sig", errors="replace") as file:
                return file.read(_MAX_FILE_BYTES)
        except (OSError, ValueError):
            return ""

    @cached_property
    def _settings(self) -> dict[str, list[str]]:
        settings: dict[str, list[str]] = {}
        section = ""
        for line in self._read(f"{self.common}/config").replace("\\\n", "").splitlines():
            line = line.strip()
            if header := _SECTION.match(line):
                section = header[1].lower() + (f".{header[2]}" if header[2] else "")
                line = line[header.end() :].strip()
            if setting := _SETTING.match(line):
                value = re.sub(r'\\(.)|"', lambda match: match[1] or "", (setting[2] or "true").strip())
                settings.setdefault(f"{section}.{setting[1].lower()}", []).append(value)
        return settings

    def setting(self, key: str) -> str:
        return self._settings.get(key, [""])[-1]

    @property
    def remotes(self) -> list[str]:
        return [key[7:-4] for key in self._settings if key.startswith("remote.") and key.endswith(".url")]

    @property
    def branch(self) -> str:
        """Empty if HEAD is detached."""
        head = self._read(f"{self._own}/HEAD").strip()
        return head.removeprefix("ref: refs/heads/") if head.startswith("ref: refs/heads/") else ""

    def default_remote(self, pushing: bool) -> str:
        keys = [f"branch.{self.branch}.pushremote", "remote.pushdefault"] * pushing
        return next(filter(None, map(self.setting, [*keys, f"branch.{self.branch}.remote"])), "origin")

    def urls(self, remote: str, pushing: bool) -> list[str]:
        """Where a remote's name, or a URL, leads. One that cannot be reached through the broker is left out."""
        named = self._settings.get(f"remote.{remote}.url", [remote])
        named = self._settings.get(f"remote.{remote}.pushurl", named) if pushing else named[:1]
        return [url for text in named if (url := web_url(self._rewritten(text)))]

    def _rewritten(self, url: str) -> str:
        rules = [
            (start, key[4:-10])
            for key, starts in self._settings.items()
            if key.startswith("url.") and key.endswith(".insteadof")
            for start in starts
            if url.startswith(start)
        ]
        start, base = max(rules, key=lambda rule: len(rule[0]), default=("", ""))
        return base + url[len(start) :]

    @cached_property
    def _packed(self) -> dict[str, str]:
        rows = (line.partition(" ") for line in self._read(f"{self.common}/packed-refs").splitlines())
        return {ref: name for name, _, ref in rows if _NAME.fullmatch(name)}

    def tip(self, ref: str) -> str:
        """The object that a full ref, or HEAD, names. Empty if there is none."""
        if ref == "HEAD" and self.branch:
            ref = f"refs/heads/{self.branch}"
        text = self._read(f"{self._own if ref == 'HEAD' else self.common}/{ref}").strip()
        return text if _NAME.fullmatch(text) else self._packed.get(ref, "")

    def refs_under(self, prefix: str) -> list[str]:
        top = os.path.realpath(f"{self.common}/{prefix}")
        loose = [
            prefix + os.path.relpath(os.path.join(folder, name), top)
            for folder, _, names in (os.walk(top) if self._is_inside(top) else ())
            for name in names
        ]
        return sorted({*loose, *(ref for ref in self._packed if ref.startswith(prefix))})
