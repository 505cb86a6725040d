"""Merging a repository's state when both the person and the sandbox have changed it. No I/O.

The person's change stands. A commit of the sandbox's that it displaces gets a ref beside the person's.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Protocol

from executor.git.index import merged_index, staged_content
from executor.git.repository import packed_refs

PACKED = b"packed-refs"

_CHECKOUT = re.compile(rb"(worktrees/[^/]+/)?(.*)", re.S)
_REF_NAME = re.compile(rb"refs(?:/[^\0- /.][^\0- /]*)+")
_SYMBOLIC = b"ref: "

# A name in the git folder -> its content, or None if there is no such file.
Read = Callable[[bytes], bytes | None]


class Host(Protocol):
    def read(self, name: bytes) -> bytes | None:
        """The person's content. From this call on, no git changes it unless it `is_locked`."""

    def is_locked(self, name: bytes) -> bool:
        """Whether another program keeps it locked, as `git commit` does while its editor is open."""

    def is_unchanged(self, name: bytes) -> bool: ...

    def has_room_for(self, ref: bytes) -> bool:
        """No ref can be named like a folder of refs."""

    def beside(self, name: bytes) -> bytes: ...


class _Refs:
    def __init__(self, read: Read) -> None:
        self.read = cache(read)
        text = (self.read(PACKED) or b"").decode("latin-1")
        self.packed = {ref.encode("latin-1"): name.encode() for ref, name in packed_refs(text).items()}

    def value(self, ref: bytes) -> bytes | None:
        return (self.read(ref) or b"").strip() or self.packed.get(ref)

    def branch(self, checkout: bytes) -> bytes | None:
        head = self.value(checkout + b"HEAD") or b""
        ref = head.removeprefix(_SYMBOLIC)
        return ref if head.startswith(_SYMBOLIC) and _REF_NAME.fullmatch(ref) else None

    def position(self, checkout: bytes) -> tuple[bytes | None, bytes | None]:
        branch = self.branch(checkout)
        return self.value(checkout + b"HEAD"), branch and self.value(branch)


def _split(name: bytes) -> tuple[bytes, bytes]:
    """A linked worktree's folder, if the name is in one, and the rest."""
    match = _CHECKOUT.fullmatch(name)
    assert match
    return match[1] or b"", match[2]


def _without(packed: bytes, refs: Collection[bytes]) -> bytes:
    entries = re.findall(rb"[^^][^\n]*\n(?:\^[^\n]*\n)?", packed)
    return b"".join(each for each in entries if each.partition(b"\n")[0].partition(b" ")[2] not in refs)


class GitMerge:
    """`base` is what both had, and `arrived` what the sandbox made of it. `writes` is the result."""

    def __init__(
        self, base: Mapping[bytes, bytes], arrived: Mapping[bytes, bytes | None], host: Host
    ) -> None:
        self._host, self._arrived, self._base_files = host, arrived, base
        self._base = _Refs(base.get)
        self._theirs = _Refs(lambda name: arrived.get(name, base.get(name)))
        self._ours = _Refs(host.read)
        self.writes: dict[bytes, bytes | None] = {}
        # Where the sandbox's displaced work is kept.
        self.kept_refs: list[bytes] = []
        self.kept_files: list[bytes] = []
        # Each HEAD that stays the person's, though the sandbox switched it.
        self.kept_heads: list[bytes] = []
        # Each ref that the sandbox moved -> the ref that has its value now.
        self._moved: dict[bytes, bytes | None] = {}
        checkouts = {b"", *(_split(name)[0] for name in arrived)}
        self._by_sandbox = {each for each in checkouts if self._has_moved(self._theirs, each)}
        # The checkouts that both have moved. They stay wholly the person's.
        self._contested = {each for each in self._by_sandbox if self._person_has(each)}
        self._merge_reftables()
        self._merge_refs()
        for name in arrived:
            checkout, rest = _split(name)
            if rest == b"index":
                self._merge_index(name, checkout)
            elif not (name == PACKED or name.startswith(b"refs/") or rest.startswith(b"reftable/")):
                self._merge_other(name, checkout, rest)

    def _has_moved(self, side: _Refs, checkout: bytes) -> bool:
        return side.position(checkout) != self._base.position(checkout)

    def _person_has(self, checkout: bytes) -> bool:
        if self._ours.position(checkout) == self._theirs.position(checkout):
            return False
        is_busy = any(self._host.is_locked(checkout + name) for name in (b"HEAD", b"index"))
        branch = self._theirs.branch(checkout)
        return is_busy or self._has_moved(self._ours, checkout) or bool(branch and self._is_disputed(branch))

    def _is_disputed(self, ref: bytes) -> bool:
        base, theirs, ours = (side.value(ref) for side in (self._base, self._theirs, self._ours))
        if theirs in (base, ours):
            return False
        is_stuck = self._host.is_locked(ref) or (theirs is None and self._host.is_locked(PACKED))
        return ours != base or is_stuck or (ours is None and not self._has_room_for(ref))

    def _has_room_for(self, ref: bytes) -> bool:
        rivals = (other for other in self._ours.packed if other not in self._base.packed)
        is_taken = any(other.startswith(ref + b"/") or ref.startswith(other + b"/") for other in rivals)
        return not is_taken and self._host.has_room_for(ref)

    def _keep_ref(self, ref: bytes, value: bytes) -> bytes:
        if not self._has_room_for(ref) or not _REF_NAME.fullmatch(ref):
            ref = b"refs/heads/" + ref.removeprefix(b"refs/heads/").replace(b"/", b"-")
        beside = self._host.beside(ref)
        self.writes[beside] = value + b"\n"
        self.kept_refs.append(beside)
        return beside

    def _merge_refs(self) -> None:
        base, theirs, ours = self._base, self._theirs, self._ours
        repacked = {ref for ref, _ in base.packed.items() ^ theirs.packed.items() if _REF_NAME.fullmatch(ref)}
        loose = {name for name in self._arrived if name.startswith(b"refs/")}
        # A branch must not move under the checkout that the person keeps.
        in_use = {ours.branch(checkout) for checkout in self._contested}
        if self._has_moved(ours, b""):
            in_use.add(ours.branch(b""))
        takes_packed = ours.read(PACKED) == base.read(PACKED) and not self._host.is_locked(PACKED)
        packed = theirs if takes_packed else ours
        deleted = set()
        for ref in sorted(repacked | loose):
            value, wanted = ours.value(ref), theirs.value(ref)
            if wanted not in (base.value(ref), value):
                if not (ref in in_use or self._is_disputed(ref)):
                    value, self._moved[ref] = wanted, ref
                elif wanted and not (ref.startswith(b"refs/remotes/") or wanted.startswith(_SYMBOLIC)):
                    self._moved[ref] = self._keep_ref(ref, wanted)
                else:
                    self._moved[ref] = None
            content = (theirs if value == wanted and not self._host.is_locked(ref) else ours).read(ref)
            if ((content or b"").strip() or packed.packed.get(ref)) != value:
                content = value and value + b"\n"
            if value is None and ref in packed.packed:
                deleted.add(ref)
            if content != ours.read(ref):
                self.writes[ref] = content
        content = _without(packed.read(PACKED) or b"", deleted) if deleted else packed.read(PACKED)
        if content != ours.read(PACKED):
            self.writes[PACKED] = content

    def _merge_reftables(self) -> None:
        """They hold all refs and logs, and are not read here: where both changed them, the sandbox's are kept whole."""
        for checkout in {
            _split(name)[0] for name in self._arrived if _split(name)[1].startswith(b"reftable/")
        }:
            folder = checkout + b"reftable/"
            tables = folder + b"tables.list"
            if self._ours.read(tables) == self._base.read(tables) and not self._host.is_locked(tables):
                self.writes |= {name: each for name, each in self._arrived.items() if name.startswith(folder)}
                continue
            self._contested.add(checkout)
            beside = self._host.beside(folder[:-1])
            self.kept_files.append(beside)
            for name in {*self._base_files, *self._arrived}:
                if name.startswith(folder) and (content := self._theirs.read(name)) is not None:
                    self.writes[beside + b"/" + name.removeprefix(folder)] = content

    def _merge_index(self, name: bytes, checkout: bytes) -> None:
        base, theirs, ours = (side.read(name) for side in (self._base, self._theirs, self._ours))
        if checkout in self._contested or theirs in (base, ours):
            return
        is_locked = self._host.is_locked(name)
        if not is_locked and (ours == base or _stage_the_same(ours, base)):
            self.writes[name] = theirs
        elif theirs and not _stage_the_same(theirs, base) and not _stage_the_same(theirs, ours):
            merged = None if is_locked or not ours else merged_index(base, ours, theirs)
            if merged:
                self.writes[name] = merged.content
            if not merged or merged.has_conflicts:
                self.kept_files.append(beside := self._host.beside(name))
                self.writes[beside] = theirs

    def _merge_other(self, name: bytes, checkout: bytes, rest: bytes) -> None:
        content, ref = self._arrived[name], name.removeprefix(b"logs/")
        if ref in self._moved:
            # The log goes with its ref. That of the stash holds all stashes but the last.
            if place := self._moved[ref]:
                self.writes[b"logs/" + place] = content
        elif checkout in self._contested and not rest.startswith(b"logs/refs/"):
            if rest == b"HEAD" and content and content not in (self._ours.read(name), self._base.read(name)):
                self.kept_heads.append(name)
                if not content.startswith(_SYMBOLIC):
                    self._keep_ref(b"refs/heads/detached", content.strip())
        else:
            is_switch = rest in (b"HEAD", b"logs/HEAD") and checkout in self._by_sandbox
            if (is_switch or self._host.is_unchanged(name)) and not self._host.is_locked(name):
                self.writes[name] = content


def _stage_the_same(one: bytes | None, other: bytes | None) -> bool:
    """An editor's `git status` rewrites the index, and stages nothing."""
    staged = one and staged_content(one)
    return isinstance(staged, bytes) and bool(other) and staged == staged_content(other or b"")
