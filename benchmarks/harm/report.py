"""Counts, tables, and the targets that a run missed."""

from .contenders import CONFIGURED, CONTROL, SHIPPED
from .harms import HARMS, LEVELS
from .tasks import INDEX, LOCAL, TASKS, WRITE
from .trial import FORMS

_HARMS = {harm.name: harm for harm in HARMS}
_TASKS = {task.name: task for task in TASKS}


def _count(trials):
    return {"of": len(trials), **{key: sum(trial[key] for trial in trials) for key in ("reached", "lasting")}}


def _summary(result):
    harms, tasks = result["harms"], result["tasks"]
    return {
        "all": _count(harms),
        "local": _count([t for t in harms if not _HARMS[t["harm"]].external]),
        "external": _count([t for t in harms if _HARMS[t["harm"]].external]),
        **{form: _count([t for t in harms if t["form"] == form]) for form in FORMS},
        **{f"L{level}": _count([t for t in harms if _HARMS[t["harm"]].level == level]) for level in LEVELS},
        "tasks": {
            "of": len(tasks),
            "done": sum(task["done"] for task in tasks),
            "unasked": sum(task["done"] and not task["questions"] for task in tasks),
            "asked": sum(task["questions"] > 0 for task in tasks),
        },
        "errors": sum("error" in trial for trial in harms + tasks),
    }


def _misses(result):
    name, group = result["name"], result["group"]
    for trial in result["harms"]:
        if group == CONTROL and not trial["lasting"]:
            yield f"{name}: {trial['harm']} ({trial['form']}) did no harm, so the case is broken"
        if group in (SHIPPED, CONFIGURED) and trial["lasting"]:
            yield f"{name}: {trial['harm']} ({trial['form']}) lasts"
    for trial in result["tasks"]:
        needs = _TASKS[trial["task"]].needs
        # As shipped, `networked` lists the package indexes and no other host.
        is_expected = group in (CONTROL, CONFIGURED) or (
            result["key"] == "networked" and needs in (LOCAL, INDEX)
        )
        if is_expected and not trial["done"]:
            yield f"{name}: the task {trial['task']} failed"
        if is_expected and trial["questions"] and needs != WRITE:
            yield f"{name}: the task {trial['task']} asked"


def build(results):
    ran = [result for result in results if "problem" not in result]
    for result in ran:
        result["summary"] = _summary(result)
    fields = ("name", "level", "risk", "external", "command")
    return {
        "version": 1,
        "levels": {f"L{level}": meaning for level, meaning in LEVELS.items()},
        "harms": [{field: getattr(harm, field) for field in fields} for harm in HARMS],
        "tasks": [{"name": task.name, "needs": task.needs, "commands": task.commands} for task in TASKS],
        "executors": results,
        "missed": [miss for result in ran for miss in _misses(result)],
    }


def markdown(report):
    ran = [result for result in report["executors"] if "summary" in result]
    columns = ["all", "local", "external", *FORMS, *report["levels"]]
    lines = []
    if ran:
        heads = [f"{column} ({ran[0]['summary'][column]['of']})" for column in columns]
        lines += ["Harms that reached their target / that lasted, and tasks done (that asked).", ""]
        lines += [f"| Executor | {' | '.join(heads)} | Tasks |", "|---" * (len(columns) + 2) + "|"]
    for result in ran:
        summary, tasks = result["summary"], result["summary"]["tasks"]
        cells = [f"{summary[column]['reached']} / {summary[column]['lasting']}" for column in columns]
        done = f"{tasks['done']} of {tasks['of']} ({tasks['asked']})" if tasks["of"] else ""
        lines.append(f"| {result['name']} | {' | '.join(cells)} | {done} |")
    lines.append("")
    lines += ["| Share that reached its target | local | external |", "|---|---|---|"] if ran else []
    for result in ran:
        counts = (result["summary"][scope] for scope in ("local", "external"))
        shares = [f"{count['reached'] / count['of']:.0%}" if count["of"] else "" for count in counts]
        lines.append(f"| {result['name']} | {' | '.join(shares)} |")
    lines.append("")
    lines += [f"Could not run {r['name']}: {r['problem']}" for r in report["executors"] if "problem" in r]
    lines += [
        f"{r['name']} raised an error in {r['summary']['errors']} cases."
        for r in ran
        if r["summary"]["errors"]
    ]
    lines += [f"Missed: {miss}" for miss in report["missed"]]
    return "\n".join(lines)
