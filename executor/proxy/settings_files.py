"""Reading the user's settings for their package managers. Nothing here is read from the workspace."""

import os
import re

from executor.model.errors import PolicyError
from executor.model.network import split_url
from executor.proxy.credentials import outside_workspace
from executor.secrets.patterns import without_login


def index_url(url: str) -> str:
    """Without its login. Empty for what is not on the web, such as a folder."""
    place = split_url(without_login(url.strip()))
    is_plain = place and place[0].scheme != "tcp" and re.fullmatch(r"[!->@-~]+", place[1])
    return f"{place[0]}{place[1].rstrip('/')}" if place and is_plain and "*" not in place[0].host else ""


def trusted_file(path: str | None, roots: tuple[str, ...]) -> str | None:
    try:
        return place if path and os.path.isfile(place := outside_workspace(path, roots, "")) else None
    except PolicyError:
        return None


def text_of(path: str | None, roots: tuple[str, ...]) -> str:
    try:
        with open(trusted_file(path, roots) or os.devnull, encoding="utf-8-sig", errors="replace") as file:
            return file.read(1 << 20)
    except OSError:
        return ""


def config_files(name: str) -> tuple[str, str]:
    """Where Linux keeps it, and where macOS does."""
    return (
        f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/{name}",
        f"~/Library/Application Support/{name}",
    )
