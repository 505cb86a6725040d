"""Measure both errors of the search for secrets, and its cost, on real projects.

    python benchmarks/secret_search.py FOLDER... [--forms tuning|held-out] [--list]

Published projects hold next to no live secret, so each file that would be hidden counts as wrongly hidden. Every file
is judged as if it were untracked, which is the worst case. Then made-up secrets are planted in copies of the files, in
memory, and each one that a sandbox could still read counts as missed.
"""

import argparse
import os
import random
import string
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from executor.secrets.files import decode, has_secret, stripped
from executor.workspace.hiding import Hider
from executor.workspace.tree import Tree

# A file's ending, and a line for it in which @@ is the secret.
FORMS = {
    "tuning": [
        (".py", 'DATABASE_PASSWORD = "@@"'),
        (".py", "client = Client(api_key='@@')"),
        (".py", 'SECRET_KEY = os.environ.get("SECRET_KEY", "@@")'),
        (".js", "const clientSecret = '@@';"),
        (".js", "mongoose.connect('mongodb://app:@@@db.internal/app');"),
        (".json", '  "password": "@@",'),
        (".yml", "  smtp_password: @@"),
        (".toml", 'auth_token = "@@"'),
        (".cfg", "password = @@"),
        (".txt", "export DB_PASS='@@'"),
        (".xml", '<add key="ApiKey" value="@@" />'),
        (".js", 'const secret = process.env.SESSION_SECRET || "@@";'),
        (".yaml", "  bindPW: '@@'"),
    ],
    "held-out": [
        (".py", 'app.config["MAIL_PASSWORD"] = "@@"'),
        (".py", 'webhook_secret: str = "@@"'),
        (".py", 'requests.get(url, auth=("deploy", "@@"))'),
        (".py", 'BROKER = "amqp://worker:@@@mq.internal:5672/"'),
        (".js", "transport.setAuth({ user: 'ci', pass: '@@' });"),
        (".js", "  headers: { 'X-Api-Key': '@@' },"),
        (".ts", "  private readonly accessToken: string = '@@';"),
        (".json", '  "ConnectionString": "Host=db;Username=app;Password=@@",'),
        (".json", '  "consumerSecret": "@@",'),
        (".yml", "      - MYSQL_ROOT_PASSWORD=@@"),
        (".yaml", "  ldapBindCredential: '@@'"),
        (".sh", "docker login --username ci --password '@@' registry.internal"),
        (".sh", "PGPASSWORD='@@' psql -h db"),
        (".toml", 'admin-password = "@@"'),
        (".txt", "staging password: @@"),
    ],
}
_PLANTS_PER_FORM = 60


def made_up(chance: random.Random) -> tuple[str, str]:
    """A kind of secret, and one of that kind."""

    def some(letters: str, count: int) -> str:
        return "".join(chance.choices(letters, k=count))

    mixed = string.ascii_letters + string.digits
    word = chance.choice(["Harbour", "Violet", "Mango", "Glacier", "Tundra"])
    kinds = {
        "token": chance.choice(["gh" + "p_", "sk" + "_live_", "gl" + "pat-"]) + some(mixed, 36),
        "generated": some(mixed, chance.randint(16, 48)),
        "hex": some("0123456789abcdef", chance.choice([32, 40, 64])),
        "chosen": f"{word}{chance.randint(10, 2030)}{chance.choice('!*_')}",
    }
    return chance.choice(list(kinds.items()))


def hidden_in(folder: Path) -> tuple[list[str], list[float]]:
    """What a sandbox would find hidden, and the CPU seconds that the first and the second open spend on that."""
    seconds = []
    with tempfile.TemporaryDirectory() as state, Tree(str(folder), watch=False) as tree:
        for _ in range(2):
            started = time.process_time()
            hider = Hider(tree, state, (), ())
            hider.update(lambda sockets: ())
            seconds.append(time.process_time() - started)
    return sorted(map(os.fsdecode, hider.covers)), seconds


def plants(files: dict[str, Path], forms: list[tuple[str, str]]) -> Iterator[tuple[str, str, bool]]:
    """Each plant's form and kind, and whether it was missed."""
    chance = random.Random(1)
    for ending, form in forms:
        hosts = sorted(name for name in files if name.endswith(ending))
        for name in chance.choices(hosts, k=_PLANTS_PER_FORM) if hosts else ():
            decoded = decode(files[name].read_bytes())
            lines = decoded.text.split("\n") if decoded else []
            kind, secret = made_up(chance)
            lines.insert(chance.randint(0, len(lines)), form.replace("@@", secret, 1))
            # A person's own settings are not among a project's tests and docs.
            path, content = f"local/settings{ending}", "\n".join(lines).encode(errors="replace")
            seen = stripped(path, content).content if has_secret(path, content) else content
            yield form, kind, secret.encode() in seen


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--forms", choices=FORMS, default="tuning")
    parser.add_argument("--list", action="store_true", help="name each file that would be hidden")
    options = parser.parse_args()
    clean: dict[str, Path] = {}
    for folder in options.folders:
        files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        hidden, (first, second) = hidden_in(folder)
        print(
            f"{folder.name}: {len(hidden)} of {len(files):,} files hidden; CPU {first:.2f} s, then {second:.2f} s"
        )
        for name in hidden if options.list else ():
            print(f"  {name}")
        clean |= {f"{folder}/{name}": path for name, path in files.items() if name not in hidden}
    results = list(plants(clean, FORMS[options.forms]))
    missed = Counter((form, kind) for form, kind, is_missed in results if is_missed)
    print(f"planted secrets missed: {missed.total()} of {len(results)}")
    for (form, kind), count in sorted(missed.items()):
        print(f"  {count:3} {kind:10} {form}")


if __name__ == "__main__":
    main()
