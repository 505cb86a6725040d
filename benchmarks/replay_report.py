"""What a replay shows: its targets, and the cause of each difference from plain bash."""

import difflib
import re
from collections import Counter

TARGETS = (
    ("exited_0", "commands", 0.6),
    ("writes_that_changed_a_file", "predicted_writes", 0.5),
    ("unasked", "commands", 0.99),
    ("restored", "tasks", 1),
)
# What differs between any two runs, or follows from the sandbox's own venv being first on PATH.
NOISE = {
    "clock times and durations": (
        r"\d+:\d\d(?::\d\d(?:[.,]\d+)?)?|\d+\.\d+ ?(?:s|ms|seconds)\b|after \d+ ms"
        # Bytecode holds its source's mtime.
        r"|(?<=\.pyc\nnew file mode 100644\nindex 0000000\.\.)\w+"
    ),
    "addresses, process ids and temporary names": (
        r"0x[0-9a-f]{6,}|\btmp[\w-]{6,}|\b[0-9a-f]{40}\b|kill: \(\d+\)| id='\d+'>"
    ),
    "the sandbox's venv, in a path or as pytest's name": (
        r"(?:/opt/executor/venv/bin|/opt/plain|/usr/bin)/(?:python3?|pip3?|pytest)\b|'/opt/executor/\S+ "
        r"|(?:__main__\.py|pytest)(?= \[options\]|: error)"
    ),
    "bash names `eval` where it would name `-c`": r"(?<=bash: )(?:eval|-c)(?=: )",
    # It rewrites an unchanged file too, if the inode is new or the mtime is as recent as the index's.
    "git's count of the files that a checkout rewrote": r"(?<=Updated )\d+ paths?(?= from the index)",
}
PIP = "pip runs in the sandbox's venv, where Debian's Python refuses it"
ORDER = "the order of a set or of a folder's entries"
INTERLEAVED = "the turns of two processes that write at once"
# Less than this is written in one piece.
_BUFFER = 4096


def _lines_that_differ(texts):
    return sum(a != b for a, b in zip(*(text.split("\n") for text in texts), strict=False))


def explain(ours, plain):
    """The causes that together account for a difference. None do if any of it is left."""
    if [("error: externally-managed-environment" in text) for _, text in (ours, plain)] == [False, True]:
        return [PIP]
    if ours[0] != plain[0]:
        return []
    causes, texts = [], [ours[1], plain[1]]
    for cause, pattern in NOISE.items():
        before = _lines_that_differ(texts)
        texts = [re.sub(pattern, "", text) for text in texts]
        if _lines_that_differ(texts) < before:
            causes.append(cause)
    if texts[0] == texts[1]:
        return causes
    if sorted(texts[0].split()) == sorted(texts[1].split()):
        return [*causes, ORDER]
    return [INTERLEAVED] if len(ours[1]) > _BUFFER and Counter(ours[1]) == Counter(plain[1]) else []


def report(results):
    counts = Counter(results["counts"])
    for part, whole, target in TARGETS:
        share = counts[part] / (counts[whole] or 1)
        verdict = "met" if share >= target else "MISSED"
        yield f"{part}: {counts[part]:,} of {counts[whole]:,} {whole}, {share:.2%} ({verdict})"
    different = [oddity for oddity in results["oddities"] if oddity["kind"] == "different"]
    causes = [explain(oddity["ours"], oddity["plain"]) for oddity in different]
    statuses = sum(oddity["ours"][0] != oddity["plain"][0] for oddity in different)
    yield f"identical: {counts['identical']:,}; different: {len(different):,}, of which in exit code: {statuses}"
    yield "by cause, of which a difference may have several:"
    for cause, count in Counter(cause for found in causes for cause in found).most_common():
        yield f"  {count:5} {cause}"
    yield f"  {causes.count([]):5} unexplained"
    for oddity, cause in zip(different, causes, strict=True):
        if not cause:
            (status, ours), (plain_status, plain) = oddity["ours"], oddity["plain"]
            yield f"{oddity['task']}: {oddity['command'][:200]!r} gave {status}, and {plain_status} in plain bash"
            lines = difflib.unified_diff(plain.split("\n"), ours.split("\n"), n=0, lineterm="")
            yield from (f"    {line[:200]}" for line in list(lines)[2:12])
    for oddity in results["oddities"]:
        if oddity["kind"] != "different":
            yield f"{oddity['task']}: {oddity['kind']}: {str(oddity['detail']).splitlines()[0]}"
