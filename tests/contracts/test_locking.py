"""Callbacks, second callers and paused readers switch no guard off, and leave nobody hanging."""

import asyncio
import os
import random
import select
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from executor import AsyncSandbox, Evidence, ExecutorError, History, Interrupted, Step, Workflow
from tests.callers import PATIENCE, Blocker, linger, on_a_thread, press_ctrl_c
from tests.support import eventually, marker, ok, replace_file, sleepers, snapshot, told, write

pytestmark = pytest.mark.timeout(120)
# For what the session does by itself, which is the same on every runtime.
on_one_runtime = pytest.mark.parametrize("runtime", ["bubblewrap"])

EXECUTOR_RUN = [Path(sys.executable).with_name("executor"), "run", "--runtime", "bubblewrap"]
WAIT_FOR_GO = "until [ -e go ]; do sleep 0.02; done"
PLANTING_JOB = f"({WAIT_FOR_GO}; echo 'echo planted' > .envrc; touch planted; sleep 600) &"
# Every write is asked about, so an approved command does no harm.
ASKING = 'version = 1\nextends = "default"\n[capabilities]\nlocal_write = "person"'


def asked_about(project):
    """A command that the default policy asks about."""
    return f"rm -rf {project}"


def records_of(text):
    return [record for record in Evidence().records() if record.get("text") == text]


def await_sweep(project):
    (project / "go").touch()
    eventually((project / "planted").exists)
    eventually(lambda: not (project / ".envrc").exists())


@contextmanager
def busy(box, method="run"):
    """The sandbox runs a command on another thread, until the block ends."""
    started = threading.Event()
    running = on_a_thread(getattr(box, method), "echo started; sleep 100", on_output=lambda *_: started.set())
    assert started.wait(PATIENCE)
    try:
        yield
    finally:
        box.interrupt()
        assert running.result(PATIENCE).interrupted


def waiting_line():
    """A `progress`, and the event that it sets when a call waits for the workspace."""
    waits = threading.Event()
    return lambda line: "waiting" in line.lower() and waits.set(), waits


# Jobs stay watched


@pytest.mark.local
def test_jobs_are_watched_while_the_approver_is_asked(open_box, project):
    box = open_box(approver=lambda request: await_sweep(project))
    ok(box, PLANTING_JOB)
    assert box.run(asked_about(project)).outcome == "denied"
    assert (project / "planted").exists()


@on_one_runtime
def test_a_secret_that_is_saved_during_a_question_is_kept_from_a_job(open_box, project):
    duration = marker()

    def approver(request):
        (project / ".env").write_text("API_KEY=made-up-value\n")
        eventually(lambda: not sleepers(duration))

    box = open_box(approver=approver)
    ok(box, f"(sleep {duration}; cat .env > seen) &")
    eventually(lambda: sleepers(duration))
    assert box.run(asked_about(project)).outcome == "denied"
    assert not (project / "seen").exists()


@on_one_runtime
def test_jobs_are_watched_while_an_async_approver_is_asked(project, runtime):
    async def main():
        def approver(request):
            return asyncio.to_thread(await_sweep, project)

        async with AsyncSandbox(project, runtime=runtime, approver=approver) as box:
            await box.run(PLANTING_JOB)
            return await box.run(asked_about(project))

    assert asyncio.run(main()).outcome == "denied"
    assert (project / "planted").exists()


@on_one_runtime
def test_jobs_are_watched_during_a_veto(open_box, project):
    box = open_box(
        veto=lambda launch: await_sweep(project) if launch.plan.classification.text == "ls" else None
    )
    ok(box, PLANTING_JOB)
    assert "planted" in ok(box, "ls")


@pytest.mark.local
def test_jobs_are_watched_during_a_dry_run(box, project):
    ok(box, PLANTING_JOB)
    with busy(box, "dry_run"):
        await_sweep(project)


@on_one_runtime
def test_jobs_are_watched_during_a_staged_dry_run(box, project):
    ok(box, PLANTING_JOB)

    def listener(*_):
        await_sweep(project)
        box.interrupt()

    assert box.stages.dry_run(box.stages.plan("echo started; sleep 100"), listener).status == "FAIL"


@on_one_runtime
def test_jobs_are_watched_during_another_sandboxs_dry_run(open_box, project):
    box, other = open_box(), open_box()
    ok(box, PLANTING_JOB)
    with busy(other, "dry_run"):
        await_sweep(project)


@on_one_runtime
def test_a_job_is_kept_from_a_new_secret_while_a_call_waits_for_the_workspace(open_box, project):
    progress, waits = waiting_line()
    box, other, duration = open_box(progress=progress), open_box(), marker()
    ok(box, f"sleep {duration} &")
    with busy(other):
        waiting = on_a_thread(box.run, "true")
        assert waits.wait(PATIENCE)
        (project / ".env").write_text("API_KEY=made-up-value\n")
        eventually(lambda: not sleepers(duration))
    assert waiting.result(PATIENCE).status == 0


# A listener that blocks


@pytest.mark.local
@pytest.mark.parametrize("ending", ["timeout", "interrupt", "close", "fallen cover"])
def test_a_flooding_command_is_stopped_while_its_listener_blocks(open_box, project, ending):
    (project / ".env").write_text("s3cret")
    box, duration = open_box(), marker()
    command = f"sleep {duration} & yes"
    with Blocker() as listener:
        running = on_a_thread(box.run, command, 1 if ending == "timeout" else 100, on_output=listener)
        listener.await_call()
        if ending == "fallen cover":
            replace_file(project / ".env", "s3cret")
        elif ending != "timeout":
            getattr(box, ending)()
        eventually(lambda: records_of(command))
        assert not sleepers(duration)
    result = running.result(PATIENCE)
    assert result.outcome == "timed_out" if ending == "timeout" else result.interrupted
    assert ("replaced on the host" in told(result)) == (ending == "fallen cover")


@on_one_runtime
def test_a_command_that_ended_is_swept_recorded_and_unlocked_while_its_listener_blocks(open_box, project):
    box, other, command = open_box(), open_box(), "echo planted > .envrc; touch made; echo done"
    with Blocker() as listener:
        running = on_a_thread(box.run, command, on_output=listener)
        listener.await_call()
        eventually(lambda: records_of(command))
        assert not (project / ".envrc").exists()
        assert ok(box, "ls") == ok(other, "ls") == "made\n"
        assert not running.done()
    assert running.result(PATIENCE).quarantined == (".envrc",)


@on_one_runtime
def test_a_slow_listener_gets_all_output_in_order_on_the_callers_thread(box):
    chunks, threads = [], set()

    def listener(stream, data):
        time.sleep(0 if chunks else 0.5)
        chunks.append(data)
        threads.add(threading.current_thread())

    ok(box, "seq 1500000", on_output=listener)
    assert b"".join(chunks).split() == [b"%d" % number for number in range(1, 1_500_001)]
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("pause", ["nobody reads", "SIGSTOP"])
def test_the_timeout_holds_while_the_command_line_is_paused(project, pause):
    duration = marker()
    command = [*EXECUTOR_RUN, "--timeout", "2", f"sleep {duration} & yes"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE) as owner:
        try:
            (sleeper,) = eventually(lambda: sleepers(duration))
            if pause == "SIGSTOP":
                owner.send_signal(signal.SIGSTOP)
            eventually(lambda: not sleeper.is_running() or not sleepers(duration))
        finally:
            owner.send_signal(signal.SIGCONT)
            while owner.stdout.read(1 << 20):
                pass
    assert owner.returncode == 124


def test_a_second_command_line_on_a_busy_workspace_says_that_it_waits(project):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*EXECUTOR_RUN, f"touch started; {WAIT_FOR_GO}"], cwd=project, **pipes):
        eventually((project / "started").exists)
        with subprocess.Popen([*EXECUTOR_RUN, "echo second"], cwd=project, **pipes) as second:
            has_spoken = select.select([second.stdout], [], [], PATIENCE)[0]
            (project / "go").touch()
            output = second.stdout.read()
    assert has_spoken
    assert (second.returncode, b"second\n" in output) == (0, True)


# Calls from inside a callback


def try_everything(box):
    """Every call that needs the turn is refused. What needs none works."""
    calls = [
        lambda: box.run("touch inner"),
        lambda: box.run("touch inner", on_output=print),
        lambda: box.run_python("1"),
        lambda: box.dry_run("ls"),
        lambda: box.read_file("early"),
        lambda: box.write_file("inner", ""),
        lambda: box.plan("ls"),
        lambda: box.classify("ls"),
        lambda: box.stages.plan("ls"),
        lambda: box.kill_job(1),
        box.undo,
        box.verify,
        box.restart,
        box.jobs,
    ]
    for call in calls:
        with pytest.raises(ExecutorError, match="in the middle of an action"):
            call()
    assert isinstance(box.notices, list)


@pytest.fixture(params=["on_output", "veto", "veto beside a listener", "progress"])
def run_with_callback(request, open_box):
    """Runs a command, in the middle of which `inside(box)` is called once."""

    def run(command, inside):
        once, others = [inside], ExitStack()

        def callback(*_):
            if once:
                once.pop()(box)
                others.close()

        if request.param == "on_output":
            box = open_box()
        elif request.param == "progress":
            box = open_box(progress=lambda line: "waiting" in line.lower() and callback())
            others.enter_context(busy(open_box()))
        else:
            box = open_box(veto=callback)
        with others:
            result = box.run(command, on_output=None if request.param in ("veto", "progress") else callback)
        assert not once
        return box, result

    return run


@on_one_runtime
def test_a_call_from_a_callback_is_refused_and_leaves_the_action_whole(run_with_callback, project):
    box, result = run_with_callback(
        "touch early; echo first; sleep 0.2; touch late; echo second", try_everything
    )
    assert (result.status, result.stdout) == (0, "first\nsecond\n")
    assert sorted(os.listdir(project)) == ["early", "late"]
    box.undo(result.id)
    assert os.listdir(project) == []


@on_one_runtime
@pytest.mark.parametrize("method", ["interrupt", "close"])
def test_a_callback_can_interrupt_and_close(run_with_callback, method):
    box, result = run_with_callback("echo started; sleep 90", lambda box: getattr(box, method)())
    assert result.interrupted
    assert [record["id"] for record in records_of("echo started; sleep 90")] == [result.id]
    if method == "close":
        with pytest.raises(ExecutorError, match="closed"):
            box.run("true")
    else:
        ok(box, "true")


FORKING = """
import os, sys, threading, warnings
from executor import ExecutorError, Sandbox

warnings.simplefilter("ignore", DeprecationWarning)
project, policy, which = sys.argv[1:]
parent, forks = os.getpid(), []

def callback(*_):
    if not forks:
        forks.append(None)
        if which == "approver":
            # Another thread has the turn at the moment of the fork.
            started = threading.Event()
            options = {"on_output": lambda *_: started.set()}
            threading.Thread(target=box.run, args=["echo; sleep 1"], kwargs=options).start()
            started.wait()
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
    return which == "approver" or None

callbacks = {"approver": lambda request: True, which: callback}
on_output = callbacks.pop("on_output", None)
try:
    with Sandbox(project, policy, "bubblewrap", **callbacks) as box:
        assert box.run("echo once >> file; echo done", on_output=on_output).stdout == "done\\n"
    assert os.getpid() == parent
except ExecutorError as error:
    assert os.getpid() != parent and "belongs to the process" in str(error)
"""


@pytest.mark.parametrize("which", ["on_output", "veto", "approver"])
def test_a_child_that_returns_from_a_callback_does_not_go_on_with_the_action(project, policy_file, which):
    command = [sys.executable, "-c", FORKING, project, policy_file(ASKING), which]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as owner:
        try:
            errors = owner.communicate(timeout=PATIENCE)[1]
        except subprocess.TimeoutExpired:
            os.killpg(owner.pid, signal.SIGKILL)
            raise
    assert (owner.returncode, errors) == (0, b"")
    assert (project / "file").read_text() == "once\n"
    assert len(records_of("echo once >> file; echo done")) == 1
    assert Evidence().verify().valid


# Approvers


@on_one_runtime
@pytest.mark.parametrize("on_output", [None, lambda *_: None], ids=["alone", "beside a listener"])
def test_an_approver_may_use_the_sandbox(open_box, project, on_output):
    def approver(request):
        if request.text == "touch outer":
            assert [change.path for change in request.dry_run().changes] == ["outer"]
            assert on_a_thread(ok, box, "echo thread").result(PATIENCE) == "thread\n"
            ok(box, "touch inner")
        return True

    box = open_box(settings=ASKING, approver=approver)
    ok(box, "touch outer", on_output=on_output)
    assert sorted(os.listdir(project)) == ["inner", "outer"]


@on_one_runtime
def test_an_approver_is_asked_one_thing_at_a_time(open_box, project):
    asking = threading.Lock()

    def approver(request):
        assert asking.acquire(blocking=False)
        time.sleep(0.05)
        asking.release()
        return True

    box = open_box(settings=ASKING, approver=approver)
    for running in [on_a_thread(ok, box, f"touch {number}") for number in range(5)]:
        running.result(PATIENCE)
    assert len(os.listdir(project)) == 5


@on_one_runtime
def test_an_async_approvers_own_tasks_may_use_the_sandbox_and_ask_one_at_a_time(
    project, policy_file, runtime
):
    open_questions, left_behind = [], []

    async def main():
        answered = asyncio.Event()

        async def later():
            await answered.wait()
            return await box.run("touch later")

        async def approver(request):
            if request.text == "touch outer":
                assert (await box.plan("ls")).decision == "run"
                await asyncio.gather(box.run("touch a"), box.run("touch b"))
                left_behind.append(asyncio.create_task(later()))
                return True
            open_questions.append(request)
            if request.text == "touch next":
                answered.set()
            await asyncio.sleep(0.3)
            assert open_questions == [request]
            open_questions.clear()
            return True

        async with AsyncSandbox(project, policy_file(ASKING), runtime, approver=approver) as box:
            await box.run("touch outer")
            await asyncio.gather(box.run("touch next"), *left_behind)

    asyncio.run(main())
    assert sorted(os.listdir(project)) == ["a", "b", "later", "next", "outer"]


@on_one_runtime
@pytest.mark.parametrize("method", ["interrupt", "close"])
def test_stopping_while_questions_are_open_hangs_nobody_and_leaves_records(open_box, project, method):
    with Blocker(True) as approver:
        box = open_box(settings=ASKING, approver=approver)
        first = on_a_thread(box.run, "touch first")
        approver.await_call()
        second = on_a_thread(box.run, "touch second")
        eventually(lambda: sum(call.is_asking for call in box._turn._calls.copy()) == 2)
        on_a_thread(getattr(box, method)).result(PATIENCE)
        assert second.result(PATIENCE).interrupted
    assert first.result(PATIENCE).interrupted
    assert (os.listdir(project), len(approver.calls)) == ([], 1)
    assert [record["executed"] for name in ("first", "second") for record in records_of(f"touch {name}")] == [
        False,
        False,
    ]
    assert Evidence().verify().valid


@on_one_runtime
def test_closing_cancels_an_async_approver(project, runtime):
    async def main():
        asked, cancelled = asyncio.Event(), asyncio.Event()

        async def approver(request):
            asked.set()
            try:
                await asyncio.sleep(100)
            finally:
                cancelled.set()

        async with AsyncSandbox(project, runtime=runtime, approver=approver) as box:
            running = asyncio.create_task(box.run(asked_about(project)))
            await asked.wait()
        await cancelled.wait()
        return await running

    assert asyncio.run(main()).interrupted
    assert len(records_of(asked_about(project))) == 1


# The async front


@on_one_runtime
def test_async_calls_start_in_order_and_cancelling_one_leaves_the_others_alone(project, runtime):
    async def main():
        async with AsyncSandbox(project, runtime=runtime) as box:
            commands = [f"touch started; {WAIT_FOR_GO}", *(f"echo {n} >> order" for n in range(6))]
            commands[5] += "; touch stuck; sleep 100"
            tasks = [asyncio.create_task(box.run(command)) for command in commands]
            await asyncio.to_thread(eventually, (project / "started").exists)
            tasks[2].cancel()
            await asyncio.wait([tasks[2]])
            (project / "go").touch()
            await asyncio.to_thread(eventually, (project / "stuck").exists)
            tasks[5].cancel()
            await asyncio.wait(tasks)
            return ["cancelled" if task.cancelled() else task.result().status for task in tasks]

    assert asyncio.run(main()) == [0, 0, "cancelled", 0, 0, "cancelled", 0]
    assert (project / "order").read_text().split() == ["0", "2", "3", "4", "5"]


@on_one_runtime
def test_a_listener_that_waits_for_an_async_call_gets_it_once_the_command_has_ended(project, runtime):
    outputs = []

    async def main():
        loop = asyncio.get_running_loop()

        def listener(*_):
            outputs.append(asyncio.run_coroutine_threadsafe(box.run("ls"), loop).result(PATIENCE).stdout)

        async with AsyncSandbox(project, runtime=runtime) as box:
            await box.run("echo started; sleep 0.1; touch last", on_output=listener)

    asyncio.run(main())
    assert outputs == ["last\n"]


@on_one_runtime
def test_an_async_sandbox_serves_several_event_loops(project, policy_file, runtime):
    async def approver(request):
        return request.text.startswith(f"touch {threading.get_ident()}-")

    async def touch_three():
        results = await asyncio.gather(*(box.run(f"touch {threading.get_ident()}-{n}") for n in range(3)))
        return [result.status for result in results]

    box = asyncio.run(AsyncSandbox(project, policy_file(ASKING), runtime, approver=approver).open())
    try:
        loops = [on_a_thread(asyncio.run, touch_three()) for _ in range(2)]
        assert [loop.result(PATIENCE) for loop in loops] == [[0, 0, 0]] * 2
    finally:
        asyncio.run(box.close())


# Stages


@on_one_runtime
def test_a_workflow_that_is_interrupted_between_steps_still_gives_its_results(open_box, project, monkeypatch):
    box = open_box(progress=lambda line: "waiting" in line.lower() and box.interrupt())
    other, stages = open_box(), box.stages
    plan = stages.plan(Workflow("three", tuple(Step(f"touch {name}") for name in "abc")))
    gate, locked = stages.gate(plan), box._provider.locked
    with ExitStack() as others:

        def once_the_other_has_it(call):
            if (project / "a").exists():
                others.enter_context(busy(other))
            return locked(call)

        monkeypatch.setattr(box._provider, "locked", once_the_other_has_it)
        run = stages.run(plan, gate)
    assert (run.status, [result.status for result in run.results]) == ("FAILED", [0, 130, 126])
    assert os.listdir(project) == ["a"]
    assert all(Evidence().find(result.id) for result in run.results)


# Ctrl-C


@on_one_runtime
@pytest.mark.parametrize("on_output", [None, lambda *_: None], ids=["alone", "beside a listener"])
@pytest.mark.parametrize("waits_for", ["turn", "workspace", "question", "approver", "veto"])
def test_ctrl_c_ends_each_wait_and_nothing_runs(open_box, project, waits_for, on_output):
    main, blocker = threading.main_thread(), Blocker(True)
    progress, waits = waiting_line()

    def callback(asked):
        if asked.plan.classification.text == "touch late":
            waits.set()
            linger()
        return None if waits_for == "veto" else blocker(asked)

    callbacks = (
        {"veto": callback, "approver": lambda _: True} if waits_for == "veto" else {"approver": callback}
    )
    box = open_box(settings=ASKING, progress=progress, **callbacks)

    def press_once_it_waits():
        if waits_for in ("turn", "question"):
            eventually(lambda: any(map(is_waiting, sys._current_frames().values())))
        else:
            assert waits.wait(PATIENCE)
        signal.pthread_kill(main.ident, signal.SIGINT)

    def is_waiting(frame):
        while frame and frame.f_code.co_name not in ("taken", "_question"):
            frame = frame.f_back
        return frame and frame.f_code.co_name == {"turn": "taken", "question": "_question"}[waits_for]

    with ExitStack() as stack:
        if waits_for in ("turn", "workspace"):
            stack.enter_context(busy(box if waits_for == "turn" else open_box()))
        elif waits_for == "question":
            stack.callback(on_a_thread(box.run, "touch /tmp/first first").result, PATIENCE)
            stack.enter_context(blocker).await_call()
        pressing = on_a_thread(press_once_it_waits)
        with pytest.raises(KeyboardInterrupt):
            box.run("touch late", on_output=on_output)
        pressing.result(PATIENCE)
    assert "late" not in ok(box, "ls")
    assert [record["executed"] for record in records_of("touch late")] == (
        [] if waits_for == "turn" else [False]
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@on_one_runtime
@pytest.mark.parametrize("method", ["run", "dry_run"])
def test_ctrl_c_in_a_blocked_listener_stops_the_command(box, method):
    def listener(*_):
        press_ctrl_c()
        linger()

    with pytest.raises(Interrupted) as raised:
        getattr(box, method)("touch made; echo started; sleep 100", on_output=listener)
    assert [change.path for change in raised.value.result.changes] == ["made"]
    ok(box, "true")


# All at once


@on_one_runtime
@pytest.mark.parametrize("seed", [1, 2])
def test_a_mix_of_threads_approvers_listeners_and_cancellations(project, policy_file, runtime, seed):
    write(project, {f"file{number}": "start\n" for number in range(4)})
    before, results, asking = snapshot(project), [], threading.Lock()

    def approver(request):
        chance = random.Random(request.text)
        assert asking.acquire(blocking=False)
        try:
            time.sleep(chance.random() / 100)
            if chance.random() < 0.3:
                # One action is asked about again if its plan has changed meanwhile.
                results.append(box.sync.run(f"ls # for {request.id} {time.monotonic_ns()}"))
            return chance.random() < 0.8
        finally:
            asking.release()

    def slow(*_):
        time.sleep(0.01)

    def meddling(*_):
        with pytest.raises(ExecutorError, match="in the middle of an action"):
            box.sync.undo()

    def actions(caller):
        """Each with its options, and how long to let it go on."""
        chance = random.Random(f"{seed} {caller}")
        for number in range(15):
            one, other = (f"file{chance.randrange(4)}" for _ in range(2))
            work = chance.choice([f"echo x >> {one}", f"rm -f {one}", f"mv {one} {other}", f"cat {one}"])
            listener = chance.choice([None, None, slow, meddling, lambda *_: box.interrupt()])
            text = f"{work}; echo half; sleep 0.01; echo y >> {other} # {seed} {caller} {number}"
            yield text, listener, chance.choice([PATIENCE, chance.random() / 5])

    def on_threads(caller):
        for text, listener, seconds in actions(caller):
            method = box.sync.dry_run if seconds < 0.02 else box.sync.run
            results.append(method(text, on_output=listener))

    async def on_tasks(caller):
        for text, listener, seconds in actions(caller):
            with suppress(TimeoutError):
                results.append(await asyncio.wait_for(box.run(text, on_output=listener), seconds))

    async def main():
        async with box:
            threads = [asyncio.wrap_future(on_a_thread(on_threads, caller)) for caller in "ab"]
            await asyncio.wait_for(asyncio.gather(*threads, on_tasks("c"), on_tasks("d")), 3 * PATIENCE)
            turn = box.sync._turn
            await asyncio.to_thread(eventually, lambda: not turn._calls)

    box = AsyncSandbox(project, policy_file(ASKING), runtime, approver=approver)
    asyncio.run(main())
    records = list(Evidence().records())
    assert [text for text, count in Counter(record["text"] for record in records).items() if count > 1] == []
    assert {result.id for result in results} <= {record["id"] for record in records}
    assert {0, 126, 130} <= {result.status for result in results}
    assert "lost" not in {record["outcome"] for record in records}
    assert Evidence().verify().valid
    history = History(project)
    history.undo(history.log()[-1].id, back_to=True)
    assert snapshot(project) == before
