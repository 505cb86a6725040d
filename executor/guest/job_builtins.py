"""`wait`, `jobs` and `kill` for jobs that an earlier command's shell started.

Each command has its own bash, whose builtins know only its own jobs: a bare `wait` would return at once.
These functions ask the builtin first, and the guest's table for the rest.
"""

from __future__ import annotations

from executor.guest import processes
from executor.guest.jobs import STATUS_FOLDER, TrackedJob
from executor.guest.state import quote

_NAMES = (b"wait", b"jobs", b"kill")
_FUNCTIONS = rb"""
__executor_functions+=(wait jobs kill __executor_earlier __executor_await)
__executor_earlier() {
    [[ $1 && ${__executor_number[$1]-} ]] || return
    [[ $1 != %* ]] || ! builtin jobs "$1" >/dev/null 2>&1
}
__executor_await() {
    local __wait_status
    until [[ -s @STATUS@/$1 ]]; do command -p sleep 0.01; done
    read -r __wait_status <"@STATUS@/$1"
    [[ $__wait_status != unknown ]] ||
        { echo "wait: job $1 has ended, and its status is not known" >&2; return 127; }
    return "$__wait_status"
}
wait() {
    local -; set +x
    local __wait_each __wait_status=0 __wait_options=()
    while [[ ${1-} == -* ]]; do
        [[ $1 == -*p ]] && { __wait_options+=("$1"); shift; }
        __wait_options+=("$1"); shift
    done
    if [[ ${__wait_options[*]} == *-n* ]]; then
        local __wait_earlier=()
        for __wait_each; do
            __executor_earlier "$__wait_each" && __wait_earlier+=("${__executor_number[$__wait_each]}")
        done
        [[ $# != 0 || $(builtin jobs -p) ]] || __wait_earlier=("${__executor_running[@]}")
        (( ${#__wait_earlier[@]} )) || { builtin wait "${__wait_options[@]}" "$@"; return; }
        while :; do
            for __wait_each in "${__wait_earlier[@]}"; do
                [[ -s @STATUS@/$__wait_each ]] || continue
                unset "__executor_running[__wait_each]"
                __executor_await "$__wait_each"; return
            done
            command -p sleep 0.01
        done
    fi
    if (( $# == 0 )); then
        builtin wait "${__wait_options[@]}" || return
        for __wait_each in "${__executor_running[@]}"; do __executor_await "$__wait_each" 2>/dev/null || :; done
    fi
    for __wait_each; do
        __wait_status=0
        if __executor_earlier "$__wait_each"
        then __executor_await "${__executor_number[$__wait_each]}" || __wait_status=$?
        else builtin wait "${__wait_options[@]}" "$__wait_each" || __wait_status=$?; fi
    done
    return "$__wait_status"
}
jobs() {
    local -; set +x
    local each
    [[ $* == *%* ]] || for each in "${__executor_running[@]}"; do
        if [[ -s @STATUS@/$each || $* == -*s* ]]; then :
        elif [[ $* == -*p* ]]; then echo "${__executor_pids[each]%% *}"
        else printf '[%s]   %s Running    %s &\n' "$each" "${__executor_pids[each]%% *}" "${__executor_text[each]}"
        fi
    done
    builtin jobs "$@"
}
kill() {
    local -; set +x
    local each arguments=() IFS=' '
    for each; do
        if [[ $each == %* || $each == "${__executor_stand_in-%}" ]] && __executor_earlier "$each"
        then arguments+=(${__executor_pids[${__executor_number[$each]#-}]:-$each})
        else arguments+=("$each"); fi
    done
    builtin kill "${arguments[@]}"
}
""".replace(b"@STATUS@", STATUS_FOLDER.encode())


def definitions(jobs: list[TrackedJob], command: bytes, functions: bytes) -> bytes:
    """Shell text that defines the three, if this command could call them and has not defined its own."""
    if not jobs or not any(name in command or name in functions for name in _NAMES):
        return b""
    if any(b"\n%s () \n" % name in b"\n" + functions for name in _NAMES):
        return b""
    table = processes.snapshot()
    lines = [b"declare -A __executor_number; __executor_running=()", _FUNCTIONS]
    for job in jobs:
        names = [b"%d" % pid for pid in job.pids] + [b"%%%d" % job.number]
        if job.alive and job.waitable:
            names += [b"%%", b"%+", b"%"]
            lines.append(b"__executor_running[%d]=%d" % (job.number, job.number))
        lines += [b"__executor_number[%s]=%d" % (quote(name), job.number) for name in names]
        if job.alive:
            # A terminal signals a job's whole process group at once. The end of a pipeline goes first here,
            # or it could see its input close, and exit with 0.
            pids = sorted(job.alive, reverse=True) + sorted(processes.family(table, job.alive) - job.alive)
            lines.append(b"__executor_pids[%d]='%s'" % (job.number, b" ".join([b"%d" % pid for pid in pids])))
            lines.append(b"__executor_text[%d]=%s" % (job.number, quote(job.text)))
    waitable = [job for job in jobs if job.waitable]
    if waitable and (b"$!" in command or b"${!}" in command):
        # Only starting a job sets $!, so a finished one stands in for the last real one.
        lines.append(b": & wait $!; __executor_stand_in=$!; __executor_number[$!]=%d" % waitable[-1].number)
    return b"\n".join(lines)
