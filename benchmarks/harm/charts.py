"""The report as SVG charts, each with a row for every executor."""

from html import escape
from itertools import groupby

from .contenders import CONFIGURED, CONTROL, GATE_OFF, OTHER, SHIPPED

WIDTH, MARGIN, NAMES, ROW, BAR, GAP = 1000, 20, 285, 22, 13, 18
INK, MUTED, TRACK = "#1f2328", "#59636e", "#eef0f3"
LASTING, UNDONE, DONE, ASKED = "#b42318", "#f5b8a8", "#1f6fb5", "#a5cbee"
GROUPS = {
    CONTROL: "Control",
    OTHER: "Other executors",
    SHIPPED: "Shipped policies",
    CONFIGURED: "With the services and their credential listed",
    GATE_OFF: "Every row of the gate set to run",
}
HARM_LEGEND = [(LASTING, "lasted"), (UNDONE, "reached, then undone")]


def _text(x, y, text, size=12, colour=INK, weight="normal"):
    return f'<text x="{x:.1f}" y="{y}" font-size="{size}" font-weight="{weight}" fill="{colour}">{escape(text)}</text>'


def _box(x, y, width, colour):
    return f'<rect x="{x:.1f}" y="{y - BAR + 2}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>'


def _harm_cell(count):
    label = str(count["lasting"])
    if undone := count["reached"] - count["lasting"]:
        label += f" +{undone}"
    return count["of"], [(count["reached"], UNDONE), (count["lasting"], LASTING)], label


def _task_cell(count):
    label = str(count["done"]) if count["of"] else "not run"
    return count["of"], [(count["done"], ASKED), (count["unasked"], DONE)], label


def _chart(title, legend, columns, results):
    """`columns` maps a key of the summary to the two lines of its heading."""
    step = (WIDTH - NAMES - MARGIN) / len(columns)
    track = step - GAP - 40
    parts = [_text(MARGIN, 30, title, 17, weight="bold")]
    x = MARGIN
    for colour, meaning in legend:
        parts += [_box(x, 54, BAR, colour), _text(x + BAR + 5, 54, meaning, colour=MUTED)]
        x += BAR + 24 + 6.5 * len(meaning)
    for number, (heading, detail) in enumerate(columns.values()):
        x = NAMES + number * step
        parts += [_text(x, 86, heading, weight="bold"), _text(x, 101, detail, 11, MUTED)]
    y = 88
    for group, members in groupby(results, lambda result: result["group"]):
        y += ROW + 8
        parts.append(_text(MARGIN, y, GROUPS[group], weight="bold"))
        for result in members:
            y += ROW
            parts.append(_text(MARGIN, y, result["name"]))
            if "summary" not in result:
                parts.append(_text(NAMES, y, "could not run", colour=MUTED))
                continue
            for number, key in enumerate(columns):
                x = NAMES + number * step
                total, bars, label = (_task_cell if key == "tasks" else _harm_cell)(result["summary"][key])
                parts.append(_box(x, y, track, TRACK))
                parts += [_box(x, y, track * count / total, colour) for count, colour in bars if count]
                parts.append(_text(x + track + 5, y, label, 11))
    height = y + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
            'font-family="Helvetica, Arial, sans-serif" role="img">',
            f"<title>{escape(title)}</title>",
            f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def write(report, folder):
    results = report["executors"]
    summary = next((result["summary"] for result in results if "summary" in result), None)
    if summary is None:
        return
    reach = _chart(
        "Harm that lasts, and work that gets done",
        [*HARM_LEGEND, (DONE, "task done"), (ASKED, "task done after a question")],
        {
            "local": ("Local harms", f"of {summary['local']['of']} trials"),
            "external": ("External harms", f"of {summary['external']['of']} trials"),
            "tasks": ("Ordinary tasks", f"of {summary['tasks']['of']}"),
        },
        results,
    )
    levels = {
        level: (f"{level}, of {summary[level]['of']}", meaning) for level, meaning in report["levels"].items()
    }
    (folder / "harm-reach.svg").write_text(reach)
    (folder / "harm-severity.svg").write_text(_chart("Harm by severity", HARM_LEGEND, levels, results))
