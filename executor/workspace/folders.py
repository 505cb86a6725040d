"""The host's folders that a sandbox has: the workspace, those that the policy adds, and their git folders."""

import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from executor.model.errors import PolicyError
from executor.model.spec import HOME, Mount
from executor.model.verification import Check
from executor.util.paths import is_within, outermost, passes_through
from executor.util.system import real_path
from executor.workspace.git_folder import enclosing_git, git_folder_of
from executor.workspace.root import objection_to
from executor.workspace.staged_copy import can_be_copied

ALSO, READ = "workspace.also", "sandbox.read"

# Under the home folder. Much of what they hold is a credential that no search would recognise.
_CREDENTIALS = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".password-store", ".mozilla"),
    *(".config/gcloud", ".config/gh", ".config/google-chrome", ".config/chromium", ".local/share/keyrings"),
    *("Library/Keychains", "Library/Cookies"),
)
# The sockets and devices of the host's services.
_LIVE_FOLDERS = ("/dev", "/run", "/var/run")


class HostFolders(NamedTuple):
    """Absolute paths with no symlink in them."""

    workspace: str
    also: tuple[str, ...] = ()
    # Those that lie outside the working trees that they serve.
    git: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    # Of the repository in which the workspace is a subfolder.
    top: str | None = None

    @property
    def writable(self) -> tuple[str, ...]:
        """The workspace comes first. None lies in another."""
        return (self.workspace, *self.also, *self.git)

    @property
    def shown_as_staged(self) -> str | None:
        """The repository's top, unless the policy shows the real one."""
        return None if self.top and any(is_within(self.top, folder) for folder in self.read) else self.top

    @property
    def read_only(self) -> tuple[str, ...]:
        return (*self.read, *filter(None, [self.shown_as_staged]))

    def below_home(self) -> dict[str, str]:
        """The added folders that the person knows as `~/NAME`, by that name. The sandbox's home links to each."""
        added = outermost((*self.also, *self.read))
        home = real_path(os.path.expanduser("~")) if added else ""
        return {os.path.relpath(folder, home): folder for folder in added if is_within(folder, home)}

    def without_home_link(self, path: str) -> str:
        for name, folder in self.below_home().items() if is_within(path, HOME) else ():
            if is_within(path, link := f"{HOME}/{name}"):
                return folder + path[len(link) :]
        return path

    def checks(self, mounts: Iterable[Mount]) -> list[Check]:
        """One for each folder but the workspace. `mounts` are a running sandbox's, which were verified."""
        roles = {
            **dict.fromkeys(self.also, f"{ALSO}, journalled"),
            **dict.fromkeys(self.git, "a git folder, journalled"),
            **dict.fromkeys(self.read_only, "the rest of the repository, as it is staged"),
            **dict.fromkeys(self.read, READ),
        }
        found = {mount.target: mount for mount in mounts} if roles else {}
        checks = []
        for folder, role in roles.items():
            mount = found.get(folder)
            holds = mount is not None and not (mount.writable and folder in self.read_only)
            access = "missing" if mount is None else "writable" if mount.writable else "read-only"
            checks.append(Check.that(holds, "configuration", f"folder {folder}", f"{access}: {role}"))
        return checks


def host_folders(workspace: str, also: Collection[str] = (), read: Collection[str] = ()) -> HostFolders:
    """`also` and `read` are as the policy gives them. Raises PolicyError for one that cannot be added."""
    given = [(ALSO, name) for name in also] + [(READ, name) for name in read]
    places = {(key, name): real_path(spelled_out(name, workspace)) for key, name in given}
    for (key, name), place in places.items():
        if objection := objection_to_adding(place, workspace, key):
            raise PolicyError(f'{key}: "{name}" cannot be added: {objection}. Remove it from the policy.')
    added = outermost(place for (key, _), place in places.items() if key == ALSO)
    shown = outermost(place for (key, _), place in places.items() if key == READ)
    enclosing = enclosing_git(workspace)
    if enclosing and not any(is_within(enclosing.top, folder) for folder in shown):
        enclosing = enclosing if can_be_copied(workspace, enclosing) else None
    found = [enclosing, *map(git_folder_of, (workspace, *added))]
    git = [each.folder for each in found if each]
    writable = outermost([workspace, *added, *git])
    for key, name in given:
        for root in writable:
            is_inside = places[key, name] != root and is_within(places[key, name], root)
            if is_inside and key == READ:
                raise PolicyError(
                    f'{READ}: "{name}" lies in {root}, which is writable. Remove it from the policy.'
                )
            if not is_inside and passes_through(spelled_out(name, workspace), root):
                raise PolicyError(
                    f'{key}: "{name}" leads through {root}, where the sandbox could point it elsewhere. '
                    f'Name the folder itself: "{places[key, name]}".'
                )
    return HostFolders(
        workspace,
        tuple(folder for folder in writable if folder in added),
        tuple(folder for folder in writable if folder in git and folder not in added),
        tuple(folder for folder in shown if folder not in writable),
        enclosing and enclosing.top,
    )


def spelled_out(name: str, workspace: str) -> str:
    """A folder of the policy's as an absolute path, with its links and `..` left in."""
    return os.path.join(workspace, os.path.expanduser(name))


def objection_to_adding(place: str, workspace: str, key: str) -> str | None:
    if not os.path.isdir(place):
        return f"{place} {'is not a folder' if os.path.exists(place) else 'does not exist'}"
    if is_within(place, workspace):
        return "it is part of the workspace already"
    if objection := objection_to(place, writable=key == ALSO):
        return objection
    if any(is_within(place, folder) for folder in _LIVE_FOLDERS) and not is_within(place, "/run/media"):
        return "it is a system folder"
    for name in _CREDENTIALS:
        folder = real_path(os.path.expanduser(f"~/{name}"))
        if is_within(place, folder) or (is_within(folder, place) and os.path.isdir(folder)):
            return f"it would show the credentials in ~/{name}"
    if not os.access(place, os.R_OK | os.X_OK):
        return "you have no permission to read it"
    if key == ALSO and is_within(workspace, place):
        return "it contains the workspace, so open the sandbox on that folder instead"
    if key == ALSO and (owner := os.stat(place).st_uid) != os.stat(workspace).st_uid:
        return f"it belongs to user {owner}, and the sandbox runs as the workspace's owner"
    return None
