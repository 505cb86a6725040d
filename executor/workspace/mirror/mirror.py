"""Copies in place of mounts, for a sandbox that shares no file system with the host."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from executor.guest.protocol import join, split
from executor.model.errors import SandboxLost, WorkspaceError, explained
from executor.model.spec import HOME, SETTINGS, Guest, Mount
from executor.util.paths import is_within
from executor.workspace.hiding import Cover, Hider
from executor.workspace.mirror.inventory import DIGEST_BYTES
from executor.workspace.mirror.kept import KeptVolumes
from executor.workspace.mirror.original import BeforeChange, HostEnd
from executor.workspace.mirror.records import batches, decode, flag
from executor.workspace.scratch import Scratch
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree

# These come back only before a restart or a dry run: most of what is written there is never needed again.
_SCRATCH = ("/tmp", HOME)
# Each round after the first carries what the other end turned out to lack.
_MAX_ROUNDS = 4
# The sandbox may have to list a large folder, or read a large file, before it answers.
_PATIENCE = 120


class Mirror:
    """The caller holds the workspace's lock, and has let `hider` look at the latest state of its tree."""

    def __init__(
        self,
        guest: Guest,
        mounts: Collection[Mount],
        hider: Hider,
        scratch: Scratch,
        max_bytes: int,
        kept: KeptVolumes | None = None,
    ) -> None:
        self._guest = guest
        self._tree = tree = hider.tree
        self._hider = hider
        self._max_bytes = max_bytes
        self._read_only: list[str] = []
        self._covers: Mapping[bytes, Cover] | None = None
        folders = self._whole_folders(mounts)
        self._ends: dict[Mount, HostEnd] = {}
        descriptions, project = [], (tree.root, *tree.extra_roots)
        judges = {each.tree.root: each for each in (hider, *hider.read_only)}
        for mount in folders:
            others = {other.target for other in folders}.union(tree.extra_roots) - {mount.target}
            skipped = _relative((path for path in others if is_within(path, mount.target)), mount)
            is_live = mount.source == tree.root
            judge = judges.get(mount.source)
            end = HostEnd(
                len(self._ends),
                judge.tree if judge else Tree(mount.source, watch=self._is_around_workspace(mount)),
                skipped,
                scratch.owner,
                workspace_state(tree.root) if is_live else scratch.path,
                # The host's own programs use the project's files, and would follow a link there.
                bounds=(mount.target, *project) if mount.target in project else (),
            )
            if judge:
                end.is_unjudged = judge.is_unjudged
            self._ends[mount] = end
            roots = map(os.fsencode, (mount.target, *tree.extra_roots) if is_live else (mount.target,))
            descriptions.append(join(flag(b"watch", self._is_followed(mount)), join(*roots), join(*skipped)))
        try:
            self._refuse_if_too_large()
            self.reshape(mounts)
            self._fill(descriptions, kept, scratch.owner)
        except BaseException:
            self.close()
            raise

    def _fill(self, descriptions: list[bytes], kept: KeptVolumes | None, owner: tuple[int, int]) -> None:
        digest, earlier = kept.take() if kept else (b"", {})
        keys = {b"%d:%d " % owner + os.fsencode(mount.target): end for mount, end in self._ends.items()}
        # What the owner may not read is left out, so another owner's inventory says nothing.
        if not all(key.startswith(b"%d:%d " % owner) for key in earlier):
            digest, earlier = b"", {}
        volumes = join(*map(os.fsencode, kept.volumes if kept else ()))
        reports = self._ask("make room for the workspace", b"open", digest, volumes, *descriptions)
        with self._exchange("take over the kept copy", ()):
            for (key, end), report in zip(keys.items(), reports, strict=True) if kept else ():
                end.take_over(earlier.get(key), report)
        self._push(list(self._ends.values()))
        if kept:
            digest = b"".join(self._ask("list its copy", b"list"))[:DIGEST_BYTES]
            kept.save(digest, {key: end.inventory() for key, end in keys.items()})

    def _whole_folders(self, mounts: Iterable[Mount]) -> list[Mount]:
        """The rest cover a secret, or only pin or protect a part of the workspace."""
        root = self._tree.root
        covered = {os.path.normpath(os.path.join(root, os.fsdecode(path))) for path in self._hider.covers}
        folders = [
            mount
            for mount in mounts
            if (mount.source != mount.target or any(mount.target == t.root for t in self._hider.trees))
            and mount.target not in covered
            and os.path.isdir(mount.source)
        ]
        if not any(mount.source == root for mount in folders):
            # Where the workspace is a dry run's copy, a read-only git folder beside it comes by itself.
            folders += [mount for mount in mounts if mount.source in self._tree.extra_roots]
        return folders

    def _is_around_workspace(self, mount: Mount) -> bool:
        """As the rest of its repository is."""
        return not mount.writable and self._tree.root.startswith(f"{mount.target}/")

    def _is_followed(self, mount: Mount) -> bool:
        return mount.target == self._tree.root or (mount.writable and mount.target not in _SCRATCH)

    def _refuse_if_too_large(self) -> None:
        size = sum(entry.size for end in self._ends.values() for _, entry in end.tree.items())
        if size > self._max_bytes:
            raise WorkspaceError(
                f"{size:,} bytes would have to be copied into the sandbox; "
                f"the limit is {self._max_bytes:,} (limits.copy_bytes)."
            )

    def close(self) -> None:
        for end in self._ends.values():
            end.close()
            if end.tree not in self._hider.trees:
                end.tree.close()

    def reshape(self, mounts: Iterable[Mount]) -> None:
        """What would be a read-only mount is refused on its way back."""
        self._read_only = [mount.target for mount in mounts if not mount.writable]
        self._covers = None

    def _protect(self) -> None:
        if self._covers is self._hider.covers:
            return
        self._covers = self._hider.covers
        places = [os.path.join(self._tree.root, os.fsdecode(path)) for path in self._covers]
        for mount, end in self._ends.items():
            covers = dict(zip(_relative(places, mount), self._covers.values(), strict=True))
            end.protect(
                covers, [path for path in _relative(self._read_only, mount) if end.tree.root_of(path)]
            )

    def _ask(self, doing: str, *fields: bytes) -> list[bytes]:
        trouble, *reply = self._guest.request(b"mirror", *fields, patience=_PATIENCE) or [b"no answer"]
        if trouble:
            raise WorkspaceError(f"the sandbox could not {doing}: {trouble[:500].decode(errors='replace')}")
        return reply

    @contextmanager
    def _exchange(self, doing: str, ends: Iterable[HostEnd]) -> Iterator[None]:
        self._protect()
        try:
            with explained(doing):
                yield
        except (ValueError, LookupError, OverflowError) as error:
            raise SandboxLost(f"the sandbox broke the protocol: {error}") from error
        finally:
            for end in ends:
                end.settle()

    def push(self) -> None:
        """Bring the sandbox's copy up to date."""
        ends = []
        for mount, end in self._ends.items():
            if mount.target == self._tree.root or end.tree in self._hider.trees:
                ends.append(end)
            elif mount.target == SETTINGS or self._is_around_workspace(mount):
                end.tree.refresh()
                ends.append(end)
        self._push(ends)

    def _push(self, ends: list[HostEnd]) -> None:
        by_number = {end.number: end for end in ends}
        with self._exchange("copy the workspace into the sandbox", ends):
            for round_ in range(_MAX_ROUNDS):
                reply = [b"", b""]
                for batch, more in batches(record for end in ends for record in end.outgoing(bool(round_))):
                    if batch:
                        reply = self._ask(
                            "take its copy of the workspace", b"put", flag(b"more", more), *batch
                        )
                wanted, declined = map(split, reply)
                for item in (*wanted, *declined):
                    by_number[item[0]].take_back(item[1:])
                for end in ends:
                    end.note_delivered()
                if not wanted:
                    return

    def pull(
        self, reread: bool = False, before_change: BeforeChange = lambda path, writer: None
    ) -> list[tuple[str, str]]:
        """Take back what changed in the sandbox. Gives (why, path) for each change that was not taken as it is.

        `before_change` is told of each path of the workspace that is about to change, and of the action that the
        guest says wrote it, if it knows.
        """
        for end in self._ends.values():
            if end.tree is self._tree:
                end.before_change = before_change
        return self._pull([end for mount, end in self._ends.items() if self._is_followed(mount)], reread)

    def pull_scratch(self) -> None:
        self._pull([end for mount, end in self._ends.items() if mount.target in _SCRATCH], reread=False)

    def _pull(self, ends: list[HostEnd], reread: bool) -> list[tuple[str, str]]:
        by_number = {end.number: end for end in ends}
        room, wanted = self._max_bytes, list[bytes]()
        with self._exchange("take the sandbox's changes back", ends):
            for round_ in range(1, _MAX_ROUNDS + 1):
                request: tuple[bytes, ...] = (b"changes", bytes(by_number), flag(b"reread", reread), *wanted)
                while request:
                    more, *batch = self._ask("send its changes", *request)
                    room -= sum(map(len, batch))
                    if room < 0 or (more and not batch):
                        raise SandboxLost(
                            f"the sandbox sent more than {self._max_bytes:,} bytes (limits.copy_bytes)"
                        )
                    for record in map(decode, batch):
                        by_number[record.folder].apply(record)
                    request = (b"more",) if more else ()
                for end in ends:
                    end.finish(is_last=round_ == _MAX_ROUNDS)
                wanted = [item for end in ends for item in end.take_wanted()]
                if not wanted:
                    break
        refusals = [(why, os.fsdecode(path)) for end in ends for why, path in end.refusals]
        for end in ends:
            end.refusals.clear()
        return refusals


def _relative(paths: Iterable[str], mount: Mount) -> list[bytes]:
    return [os.fsencode(os.path.relpath(path, mount.target)) for path in paths]
