"""Generated programs really run, on two scratch files, and the audit hook's account is the truth."""

import json
import random
import subprocess
import sys
import textwrap
from pathlib import Path

from executor.classify.python import classify_python

PRELUDE = (
    "import os, contextlib, functools\nfrom pathlib import Path\nf = len\np = 'a'\nm = 'r'\no = ['a', 'b']\n"
)
VALUES = {
    "f": [
        "len",
        "print",
        "os.remove",
        "os.path.exists",
        "Path.unlink",
        "open",
        "lambda q: open(q, m)",
        "Path(p).replace",
    ],
    "p": ["'a'", "'b'", "Path('b')", "Path('.') / 'a'", "f'{p}'", "str(p)"],
    "m": ["'r'", "'rb'", "'w'", "'a'", "m[:1] + '+'"],
    "o": ["os", "['a', 'b']", "os.path"],
    "open": ["print", "max"],
}
USES = [
    *(
        "f(p)",
        "open(p, m)",
        "open(p)",
        "print(p, m)",
        "o.remove(p)",
        "list(map(f, [p]))",
        "sorted([p], key=f)",
    ),
    *(
        "functools.partial(f, p)()",
        "Path(p).open(m)",
        "Path(p).read_text()",
        "p.replace('b')",
        "g()",
        "del open",
    ),
    *(
        "[open(p, m) for m in ['r', 'rb']]",
        "[f(p) for p in ['b']]",
        "z = (open(p, m) for _ in 'x')",
        "list(z)",
    ),
    *("p, m = 'b', 'w'", "(m := 'w')", "1 / 0", "os.remove(p)", "open(p, 'w')"),
]
BLOCKS = [
    *("if 0:\n{}", "if 1:\n{}", "if 0:\n{}\nelse:\n{}", "for _ in 'xy':\n{}", "for p in ['a', 'b']:\n{}"),
    *(
        "for _ in '':\n{}",
        "def g():\n{}",
        "def g(m='w'):\n{}\ng()",
        "def g():\n  global m, p, f\n{}",
        "class C:\n{}",
    ),
    *(
        "try:\n{}\nexcept Exception:\n{}",
        "try:\n{}\nfinally:\n{}",
        "with contextlib.suppress(Exception):\n{}",
    ),
    *("with Path('a').open():\n{}", "match 'w':\n case m:\n{}"),
]
COVERED_BY = {"delete": {"delete"}, "overwrite": {"overwrite"}, "write": {"overwrite", "change", "create"}}


def block(choose, depth):
    lines = []
    for _ in range(choose.randint(1, 4 - depth)):
        roll = choose.random()
        if roll < 0.35 and depth < 2:
            bodies = (textwrap.indent(block(choose, depth + 1), "  ") for _ in range(2))
            lines.append(choose.choice(BLOCKS).format(*bodies))
        elif roll < 0.65:
            name = choose.choice(list(VALUES))
            lines.append(f"{name} = {choose.choice(VALUES[name])}")
        else:
            lines.append(choose.choice(USES))
    return "\n".join(lines)


def disagreements(seed, count, folder):
    choose = random.Random(seed)
    programs = [f"{PRELUDE}{block(choose, 0)}\n{choose.choice(USES)}" for _ in range(count)]
    runner = [sys.executable, "-IB", Path(__file__).with_name("audited_run.py")]
    output = subprocess.run(
        runner, input=json.dumps(programs), cwd=folder, text=True, capture_output=True, check=True
    )
    wrong, read_only, predicted_writes = [], 0, 0
    for program, writes in zip(programs, json.loads(output.stdout), strict=True):
        result = classify_python(program)
        if any(effect.kind == "unknown" for effect in result.effects):
            continue
        read_only += result.reversibility == "read_only"
        predicted_writes += bool(writes)
        for kind, path in writes:
            if not any(e.kind in COVERED_BY[kind] and e.target in (None, path) for e in result.effects):
                wrong.append((program, kind, path))
    return wrong, read_only, predicted_writes


def test_every_write_that_happens_was_predicted_or_the_code_is_unknown(tmp_path):
    wrong, read_only, predicted_writes = disagreements(seed=1, count=3000, folder=tmp_path)
    assert wrong == []
    # Calling everything unknown would pass the line above.
    assert read_only > 300
    assert predicted_writes > 200
