"""Hearing each call that can change a file, through seccomp's user notification.

It only listens: the kernel performs every call. A second thread of the caller's can change a path after it was
read here, so what is heard is a claim, and the journal stays the authority on what changed.
"""

from __future__ import annotations

import _thread
import fcntl
import os
import signal
import stat
import struct
import time

from executor.guest import claim_log, files, system_calls
from executor.guest.channel import GuestChannel
from executor.guest.claim_log import CALLING, CHANGING, MISSED, MOVING, QUIET, record
from executor.guest.claims import SandboxClaims
from executor.guest.owners import ProcessOwners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_CONTINUE = _SYNC_WAKE_UP = 1
# How soon after a call it is looked at again, and how seldom once nothing new has come.
_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.01, 0.5
# Looks take at most a quarter of the time, but this much may be spent ahead, so a short burst is never put off.
_ADVANCE_SECONDS = 0.05
# The lock is let go after this many paths, since calls wait for it.
_BATCH = 16


class _Call:
    __slots__ = ("id", "number", "owner", "targets", "thread", "user_time")

    def __init__(self, id: int, thread: int, number: int) -> None:
        self.id, self.thread, self.number = id, thread, number
        self.owner = b""
        self.targets: list[tuple[bytes, os.stat_result | None]] = []
        self.user_time: int | None = None

    def moves_folder(self) -> bool:
        return len(self.targets) == 2 and any(s and stat.S_ISDIR(s.st_mode) for _, s in self.targets)

    def is_over(self) -> bool:
        """Only what the kernel shows counts: a thread can be kept from running for any length of time."""
        doing = files.read_or_empty(f"/proc/{self.thread}/syscall").partition(b" ")[0].strip()
        if doing not in (b"", b"running"):
            return int(doing) != self.number
        fields = files.read_or_empty(f"/proc/{self.thread}/stat").rpartition(b") ")[2].split()
        if not fields or fields[0] == b"Z":
            return True
        self.user_time = int(fields[11]) if self.user_time is None else self.user_time
        return int(fields[11]) > self.user_time + 1


class FileListener:
    """One thread answers the calls. The guest's main thread does all that takes longer, through `work`."""

    def __init__(self, notifications: int, column: int, channel: GuestChannel) -> None:
        self.owners = ProcessOwners()
        self.wakeup, self._wake = files.wakeup_pipe()
        self._notifications = notifications
        self._targets = system_calls.targets_by_number(column)
        self._channel = channel
        self._claims: SandboxClaims | None = None
        # For a copy, in place of claims.
        self.on_call: Callable[..., None] | None = None
        self._lock = _thread.allocate_lock()
        # Thread -> its last call, until that is known to be over.
        self._in_progress: dict[int, _Call] = {}
        self._is_quiet = True
        # Calls that wait for the main thread, and those that wait for the host.
        self._held: list[_Call] = []
        self._awaiting_host: list[_Call] = []
        self._has_news = self._wants_waking = False
        # A waiting shell that nothing can have tampered with. Its own calls change no file of the workspace.
        self._untouched_shell = 0
        self._pause = _FIRST_LOOK_SECONDS
        self._next_look = self._rested_at = 0.0
        channel.on_saved, channel.on_close = self._saved, self._close
        try:  # noqa: SIM105 - before Linux 6.6 each call only takes longer
            fcntl.ioctl(notifications, _SET_FLAGS, _SYNC_WAKE_UP)
        except OSError:
            pass
        _thread.start_new_thread(self._listen, ())

    def follow(self, log_path: bytes, roots: dict[bytes, bytes], skipped: bytes) -> None:
        """Call before any command has run."""
        log = os.open(log_path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW)
        self._claims = SandboxClaims(log, roots, skipped, self.owners)

    # The listener's thread

    def _listen(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        empty = bytes(_NOTIFICATION.size)
        while True:
            buffer = bytearray(empty)
            try:
                fcntl.ioctl(self._notifications, _RECEIVE, buffer)
            except OSError:
                # Its process was killed, or a signal took the call back.
                continue
            id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
            if self.on_call and thread != 1:
                try:  # noqa: SIM105 - a call that cannot be read goes to the action in hand
                    self.on_call(thread, self._targets[number], tuple(arguments))
                except Exception:
                    pass
            claims = self._claims
            if (
                thread == 1
                or claims is None
                or self._hear(claims, _Call(id, thread, number), tuple(arguments))
            ):
                self._let_go(id)

    def _hear(self, claims: SandboxClaims, call: _Call, arguments: tuple[int, ...]) -> bool:
        """Whether the call may go on at once."""
        with self._lock:
            if call.thread == self._untouched_shell:
                return True
            self._untouched_shell = 0
            try:
                may_go_on, records = self._understand(claims, call, arguments), b""
            except (FileNotFoundError, ProcessLookupError):
                may_go_on, records = True, b""
            except Exception:
                may_go_on, records = True, record(MISSED, self.owners.of(call.thread))
            if may_go_on:
                self._start(claims, call, records)
            else:
                self._held.append(call)
            if self._wants_waking or not may_go_on:
                self._wants_waking = False
                try:  # noqa: SIM105 - a full pipe wakes it too
                    os.write(self._wake, b"x")
                except BlockingIOError:
                    pass
            return may_go_on

    def _understand(self, claims: SandboxClaims, call: _Call, arguments: tuple[int, ...]) -> bool:
        may_go_on = True
        for effect, given in system_calls.named_paths(call.thread, self._targets[call.number], arguments):
            if given == b"/dev/null":
                continue
            path, status = system_calls.resolve(call.thread, given, effect)
            is_special = status and effect == system_calls.WRITES and stat.S_ISFIFO(status.st_mode)
            if claims.name_of(path) is None or (status and effect == system_calls.CREATES):
                continue
            call.owner = call.owner or self.owners.of(call.thread)
            call.targets.append((path, status))
            may_go_on = may_go_on and (is_special or not claims.needs_saving(path, status, call.owner))
        return bool(may_go_on) and not call.moves_folder()

    def _start(self, claims: SandboxClaims, call: _Call, records: bytes = b"") -> None:
        if self._is_quiet:
            self._is_quiet, records = False, record(CALLING) + records
        kind = MOVING if call.moves_folder() else CHANGING
        for path, status in call.targets:
            records += claims.claim(path, status, kind, call.owner, call)
        if kind == MOVING:
            records += claims.follow_move(call.targets[0][0], call.targets[1][0], call)
        call.targets.clear()
        self._in_progress[call.thread] = call
        self._has_news = True
        if records:
            claims.write(records)

    def _let_go(self, id: int) -> None:
        try:  # noqa: SIM105 - its process may have been killed meanwhile
            fcntl.ioctl(self._notifications, _SEND, _RESPONSE.pack(id, 0, 0, _CONTINUE))
        except OSError:
            pass

    # The main thread

    def start_waiting_shell(self, fork: Callable[[], int]) -> None:
        """Pass over its calls until any other is heard, since taking control of a process needs one."""
        with self._lock:
            pid = fork()
            self._untouched_shell = pid if self._is_quiet and not (self._held or self._awaiting_host) else 0

    def forget_waiting_shell(self) -> None:
        """Before it gets a command, and when it has gone."""
        self._untouched_shell = 0

    def begin_python(self, session: int, action: bytes) -> None:
        earlier = self.owners.begin(session, action)
        if earlier and self._claims and self._claims.changing:
            with self._lock:
                self._claims.hand_over(earlier, action)

    def end(self, action: bytes, has_jobs: bool, python: int | None, spare: int | None) -> None:
        """Before the action's reply, so that the host finds every stamp."""
        self.owners.end(action, has_jobs, python, spare)
        self.settle(has_jobs)

    def settle(self, has_jobs: bool = True) -> None:
        """Stamp all that can be stamped now."""
        self._look(all_over=not has_jobs)
        if (
            has_jobs
            and self._claims
            and any(each.was_unheld for each in list(self._claims.changing.values()))
        ):
            self._look()

    def seconds_to_wait(self) -> float | None:
        """Until `work` is due. With None, `wakeup` can be read when it is."""
        with self._lock:
            if self._has_news and self._pause:
                self._pause, self._next_look = 0, max(time.monotonic() + _FIRST_LOOK_SECONDS, self._rested_at)
            self._wants_waking = not self._has_news
            if self._has_news or self._in_progress or (self._claims and self._claims.changing):
                return max(0.0, self._next_look - time.monotonic())
            return None

    def work(self, is_watching: bool) -> None:
        """`is_watching`: a command or a job is running."""
        if self._held:
            self._decide_held()
        if is_watching and time.monotonic() >= self._next_look and self.seconds_to_wait() == 0:
            self._look_and_tell()

    def before_output(self) -> None:
        """Whoever acts on a command's output finds the stamps of all that it wrote before."""
        if self._has_news and time.monotonic() + _ADVANCE_SECONDS >= self._rested_at:
            for _ in range(4):
                if self._look_and_tell():
                    break
                time.sleep(0.001)

    def _look_and_tell(self) -> bool:
        was_quiet, worked = self._is_quiet, time.thread_time()
        is_quiet = self._look()
        if is_quiet and not was_quiet:
            self._channel.send(b"quiet")
        now = time.monotonic()
        self._pause = min(max(2 * self._pause, _FIRST_LOOK_SECONDS), _LAST_LOOK_SECONDS)
        self._rested_at = max(now, self._rested_at) + 3 * (time.thread_time() - worked)
        self._next_look = max(now + self._pause, self._rested_at)
        return is_quiet

    def _look(self, all_over: bool = False) -> bool:
        """Stamp what the sandbox is done with. Gives whether no call is in progress."""
        claims = self._claims
        if claims is None:
            return True
        with self._lock:
            self._has_news = False
            calls, paths = list(self._in_progress.values()), list(claims.changing)
        over = [call for call in calls if all_over or call.is_over()]
        with self._lock:
            for call in over:
                if self._in_progress.get(call.thread) is call:
                    del self._in_progress[call.thread]
            if not (self._in_progress or self._is_quiet):
                self._is_quiet = True
                claims.write(record(QUIET))
            is_quiet = self._is_quiet
        for first in range(0, len(paths), _BATCH):
            with self._lock:
                claims.finish(paths[first : first + _BATCH], self._has_ended, all_over)
        if paths:
            with self._lock:
                claims.forget_old()
        return is_quiet

    def _has_ended(self, call: object) -> bool:
        return not (isinstance(call, _Call) and self._in_progress.get(call.thread) is call)

    def _decide_held(self) -> None:
        claims = self._claims
        assert claims
        if self._awaiting_host:
            return
        with self._lock:
            held, self._held = self._held, []
        # The host must know which of the sandbox's own changes have ended.
        self._look()
        for call in held:
            if call.moves_folder() and not any(
                claims.needs_saving(path, status, call.owner)
                or claims.any_below_needs_saving(path, call.owner)
                for path, status in call.targets
            ):
                self._release(claims, call)
            else:
                self._awaiting_host.append(call)
        if self._awaiting_host:
            names = {claims.name_of(path) or b"" for call in self._awaiting_host for path, _ in call.targets}
            self._channel.send(b"save", *names)

    def _release(self, claims: SandboxClaims, call: _Call) -> None:
        with self._lock:
            self._start(claims, call)
        self._let_go(call.id)

    def _saved(self) -> None:
        assert self._claims
        saved, self._awaiting_host = self._awaiting_host, []
        for call in saved:
            self._release(self._claims, call)

    def rewrite_log(self) -> None:
        if self._claims:
            with self._lock:
                self._claims.rewrite_log(b"" if self._is_quiet else record(CALLING))

    def _close(self) -> None:
        """The host has gone, and every process ends with this one."""
        if self._claims:
            self._claims.write(record(claim_log.ALL_DONE))
