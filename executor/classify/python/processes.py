"""Library calls that start or signal processes. Commands go to the shell classifier."""

from executor.classify.python.recorder import CallSite, Handler, handled_by
from executor.classify.python.values import FALSE, HOLE, HOME, TRUE, Value, ValueKind, is_spelled, library
from executor.model.effects import EffectKind

_UNKNOWN_WORD = '"$unknown"'
_RUN_TIME_COMMAND = "run a command that is only known at run time"


def _shell_text(call: CallSite, command: Value, folder: Value | None = None) -> None:
    if command.kind is not ValueKind.TEXT or command.pattern:
        call.unknown(_RUN_TIME_COMMAND)
        return
    for text in command.texts:
        if not is_spelled(text):
            # The missing part may hold any syntax. What surrounds it is still worth telling.
            call.unknown(_RUN_TIME_COMMAND)
        if text != HOLE:
            call.recorder.command(
                call.node, text.replace(HOLE, "${unknown}").replace(HOME, "${HOME}"), folder
            )


def _word(value: Value) -> str:
    if value.kind not in (ValueKind.TEXT, ValueKind.PATH) or value.pattern or len(value.texts) > 1:
        return _UNKNOWN_WORD
    quoted = "'" + value.texts[0].replace("'", "'\\''") + "'"
    return quoted.replace(HOLE, f"'{_UNKNOWN_WORD}'").replace(HOME, "'\"$HOME\"'")


def _subprocess(call: CallSite) -> Value | None:
    command, folder = call.required(0, "args"), call.argument(None, "cwd")
    shell = call.argument(None, "shell") or FALSE
    if len(call.positional) > 1 or call.argument(None, "env", "executable") or shell not in (TRUE, FALSE):
        call.unknown("run a command with settings that may change what it does")
    if shell == TRUE:
        _shell_text(
            call, command.items[0] if command.kind is ValueKind.LIST and command.items else command, folder
        )
    elif command.kind is ValueKind.LIST:
        call.recorder.command(call.node, " ".join(map(_word, command.items)), folder)
    elif command.literal is not None:
        call.recorder.command(call.node, _word(command), folder)
    else:
        call.unknown(_RUN_TIME_COMMAND)
    return library("process()") if call.name.endswith("Popen") else None


def _signal(call: CallSite) -> None:
    call.add(EffectKind.CONTROL, "send a signal to a process")


def _privilege(call: CallSite) -> None:
    call.add(EffectKind.PRIVILEGE, f"change the process's identity or root folder with {call.name}")


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(
        ("os.system", "os.popen", "subprocess.getoutput", "subprocess.getstatusoutput"),
        lambda call: _shell_text(call, call.required(0, "command", "cmd")),
    ),
    **handled_by(_subprocess, "subprocess", "run call check_call check_output Popen"),
    **handled_by(_signal, "os", "kill killpg"),
    **handled_by(
        _privilege, "os", "setuid seteuid setreuid setresuid setgid setegid setregid setgroups chroot"
    ),
}
