"""The projects, and the commands that a developer would type in each."""

from typing import NamedTuple


class Project(NamedTuple):
    name: str
    toolchain: str
    # What its registry calls the source archive.
    archive: str
    install: str
    build: str
    test: str
    # Finds the counts in the tests' output.
    counts: str
    # The Debian packages that hold its dependencies, or the folder of the archive that is the project.
    extra: str = ""


def _uv(name: str, version: str) -> Project:
    install = "uv venv -q && uv pip install -q -e . pytest freezegun"
    counts = r"\d+ (?:passed|failed|skipped|error)"
    return Project(
        name, "uv", f"{name}=={version}", install, "uv build -q", "uv run --no-sync pytest -q", counts
    )


def _cargo(name: str, needs: str) -> Project:
    counts = r"\d+ passed; \d+ failed"
    return Project(
        name, "cargo", f"rust-{name}", "cargo fetch", "cargo build", "cargo test --lib --tests", counts, needs
    )


def _go(name: str, archive: str, needs: str = "") -> Project:
    return Project(
        name,
        "go",
        archive,
        "go mod tidy",
        "go build ./...",
        "go test -vet=off -v -count=1 ./...",
        r"--- \w+",
        needs,
    )


def _maven(name: str, archive: str, needs: str) -> Project:
    plugins = "libmaven-compiler-plugin-java libmaven-resources-plugin-java libmaven-jar-plugin-java libsurefire-java"
    counts = r"(?m)Tests run: \d+, Failures: \d+, Errors: \d+, Skipped: \d+$"
    steps = ("mvn -B -q validate", "mvn -B -q -DskipTests package", "mvn -B test")
    return Project(name, "maven", archive, *steps, counts, f"{plugins} junit5 {needs}")


_TAP = r"# (?:tests|pass|fail) +\d+"
PROJECTS = (
    _uv("itsdangerous", "2.2.0"),
    _uv("markupsafe", "3.0.2"),
    Project("minimist", "npm", "minimist@1.2.5", "npm install", "npm pack", "npx tape test/*.js", _TAP),
    Project(
        "create-vite's React app",
        "npm",
        "create-vite@7.1.1",
        "npm install",
        "npm run build",
        "npm run lint -- --format json",
        r'"errorCount":\d+',
        "template-react-ts",
    ),
    Project(
        "fastq",
        "pnpm",
        "fastq@1.17.1",
        "pnpm install",
        "pnpm run typescript",
        "pnpm exec tape test/*.js",
        _TAP,
    ),
    Project("deep-is", "pnpm", "deep-is@0.1.4", "pnpm install", "pnpm pack", "pnpm test", _TAP),
    _cargo(
        "walkdir", "librust-same-file-dev librust-doc-comment-dev librust-winapi-util-dev librust-winapi-dev"
    ),
    _cargo("aho-corasick", "librust-memchr-dev"),
    _go("go-runewidth", "golang-github-mattn-go-runewidth", "golang-github-rivo-uniseg-dev"),
    _go("pflag", "golang-github-spf13-pflag"),
    _maven("commons-cli", "libcommons-cli-java", "junit4"),
    _maven("jsemver", "libsemver-java", "junit4"),
)
