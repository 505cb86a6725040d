"""Showing the user's package caches so that a sandbox can use them, and never write them."""

import os
import re
import stat
from contextlib import suppress
from dataclasses import replace

from executor.model.spec import ADDITIONS, Mount, Purpose
from executor.util.paths import is_within
from executor.workspace.scratch import Scratch
from executor.workspace.tools import credentials
from executor.workspace.tools.caches import CACHES, Cache, locate
from executor.workspace.tools.downloads import Downloads, opened
from executor.workspace.tools.links import LinkFolder
from executor.workspace.tools.places import Places, entries, within_any
from executor.workspace.tools.settings import UserSettings
from executor.workspace.tools.staleness import Snapshot

_OWN = f"{ADDITIONS}/caches"
_READ_ONLY = f"{ADDITIONS}/user-caches"


def _hidden(cache: Cache, source: str) -> list[str]:
    strangers = [entry.path for entry in entries(source) if not re.fullmatch(cache.shown, entry.name)]
    named = credentials.matches(source, cache.hidden, folders=True)
    return [*strangers, *(path for path in named if not within_any(path, strangers))]


def _forget_older_indexes(cache: Cache, source: str, ours: str) -> None:
    for path in credentials.matches(ours, cache.indexes):
        with suppress(OSError):
            if os.lstat(source + path.removeprefix(ours)).st_mtime_ns > os.lstat(path).st_mtime_ns:
                with opened(ours) as top:
                    _unlink(os.path.relpath(path, ours).split("/"), top)


def _unlink(names: list[str], folder: int) -> None:
    if len(names) == 1:
        os.unlink(names[0], dir_fd=folder)
    else:
        with opened(names[0], folder) as below:
            _unlink(names[1:], below)


class CacheMounts:
    """Until `place` is called, the sandbox has only its own downloads, in one folder."""

    def __init__(self, places: Places, downloads: Downloads, scratch: Scratch) -> None:
        self._downloads = downloads
        self._scratch = scratch
        self._places = places
        self._shows_users = False
        self._made = 0
        # Each cache's path in the sandbox.
        self.targets = {cache: f"{_OWN}/{cache.name}" for cache in CACHES}

    def place(self, settings: UserSettings, shows_users: bool) -> None:
        """Give each cache the path that it has on the host, where that matters."""
        self._shows_users = shows_users
        for cache in CACHES:
            place = locate(cache, self._places, settings)
            if place and (cache.is_pinned or self._source(place)):
                others = self.targets.values()
                if not any(is_within(place, other) or is_within(other, place) for other in others):
                    self.targets[cache] = place

    def _source(self, place: str) -> str:
        """Empty unless the user has a cache there, which the sandbox's user could add to."""
        found = self._places.resolve(place) if self._shows_users and not is_within(place, _OWN) else None
        if (
            found is None
            or not self._places.may_be_a_cache(found.real)
            or self._places.was_writable(found.real)
        ):
            return ""
        status = os.stat(found.real)
        is_usable = stat.S_ISDIR(status.st_mode) and status.st_uid == self._scratch.owner[0]
        return found.real if is_usable else ""

    def target(self, name: str) -> str:
        return next(target for cache, target in self.targets.items() if cache.name == name)

    def mounts(self, snapshot: Snapshot, overlays: bool) -> list[Mount]:
        downloads = self._downloads
        own = [cache.name for cache, target in self.targets.items() if is_within(target, _OWN)]
        mounts = [Mount(_OWN, downloads.own(own), writable=True, purpose=Purpose.DOWNLOADS)]
        for cache, target in self.targets.items():
            if source := self._source(target):
                show = self._overlaid if overlays else self._linked
                snapshot.note_cache(source)
                hidden, masks = _hidden(cache, source), snapshot.find_credentials(source, cache.suspects)
                masks = {path: mask for path, mask in masks.items() if not within_any(path, hidden)}
                mounts += show(cache, source, target, hidden, masks)
            elif cache.name not in own:
                mounts.append(Mount(target, downloads.kept(cache.name), True, purpose=Purpose.DOWNLOADS))
        return mounts

    def _overlaid(
        self, cache: Cache, source: str, target: str, hidden: list[str], masks: dict[str, bytes]
    ) -> list[Mount]:
        kept = self._downloads.kept(cache.name)
        self._downloads.adopt_own(cache.name, kept)
        _forget_older_indexes(cache, source, kept)
        between = (self._masking_layer(source, hidden, masks), kept) if hidden or masks else (kept,)
        layer = self._downloads.layer(cache.name)
        return [Mount(target, source, True, layer=layer, between=between, purpose=Purpose.CACHE)]

    def _masking_layer(self, source: str, hidden: list[str], masks: dict[str, bytes]) -> str:
        scratch, self._made = self._scratch, self._made + 1
        folder = f"masks/{self._made}"
        for path in (*hidden, *masks):
            scratch.make_parents(name := folder + path.removeprefix(source))
            if path in masks:
                scratch.give_to_owner(scratch.file(name, masks[path]))
            else:
                # A whiteout, which anybody may make since Linux 5.8.
                os.mknod(os.path.join(scratch.path, name), stat.S_IFCHR, 0)
        return scratch.folder(folder)

    def _linked(
        self, cache: Cache, source: str, target: str, hidden: list[str], masks: dict[str, bytes]
    ) -> list[Mount]:
        ours, seen_at = self._downloads.linked(cache.name), f"{_READ_ONLY}/{cache.name}"
        self._downloads.adopt_own(cache.name, ours)
        with self._downloads.locked():
            _forget_older_indexes(cache, source, ours)
            LinkFolder(cache, source, seen_at, set(hidden), masks, self._scratch).fill(ours)
        covers = [credentials.blank(self._scratch, path) for path in hidden if not os.path.islink(path)]
        covers += credentials.covers(self._scratch, source, masks)
        return [
            Mount(target, ours, writable=True, purpose=Purpose.DOWNLOADS),
            Mount(seen_at, source, purpose=Purpose.CACHE),
            *(replace(cover, target=seen_at + cover.target.removeprefix(source)) for cover in covers),
        ]
