"""From a command's words to the requests that it will make, so that one question can cover exactly those.

A wrong or missing prediction costs a second question, about the request as it was seen on the wire.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from executor.git.repository import Repository
from executor.model.effects import Call, Classification, Effect, EffectKind, Word
from executor.model.network import PUSH, Permit, RefAction, RefChange, split_url
from executor.model.shell import ShellContext
from executor.policy.network import (
    AWS,
    CARGO_REGISTRY,
    CONDA_CHANNEL,
    DEFAULT_PORTS,
    GIT_FORGE,
    GO_PROXY,
    MAVEN_REPOSITORY,
    NPM_REGISTRY,
    PYTHON_INDEX,
)
from executor.proxy.git_wire import remote_urls
from executor.proxy.values import leaves, parse_json, switch

_PRESETS = {
    **dict.fromkeys(("pip", "pip3", "pipx", "pipenv", "uv", "uvx", "poetry", "pdm", "twine"), PYTHON_INDEX),
    **dict.fromkeys(("npm", "npx", "pnpm", "yarn", "bun", "bunx"), NPM_REGISTRY),
    "cargo": CARGO_REGISTRY,
    "go": GO_PROXY,
    **dict.fromkeys(("mvn", "mvnw", "gradle", "gradlew"), MAVEN_REPOSITORY),
    **dict.fromkeys(("conda", "mamba", "micromamba"), CONDA_CHANNEL),
    "git": GIT_FORGE,
    "aws": AWS,
}
_METHOD_WORD = re.compile(r"(?:--method=)?(POST|PUT|PATCH|DELETE)|--post-(?:data|file)(?:=.*)?", re.S)
_QUOTED_URL = re.compile(r"""["'](https?://[^\s"'{}\\]+)["']""")
_SWITCHES_BRANCH = re.compile(r"\b(?:checkout|switch)\b")
_AWS_SERVICES = {"s3api": "s3", "configservice": "config", "deploy": "codedeploy"}
_AWS_OWN_OPTIONS = re.compile(
    r"--(?:region|profile|output|query|color|endpoint-url|ca-bundle|body|debug"
    r"|(?:no-)?cli-[\w-]+|no-paginate|no-verify-ssl)"
)
_MAX_TEXT = 4096


class Destination(NamedTuple):
    """Where a call sends its requests. `url` is empty if it cannot be told. `preset` is the kind of host."""

    url: str = ""
    preset: str = ""
    permits: tuple[Permit, ...] = ()
    # For a program that does not speak HTTP, the port that it usually connects to.
    port: int = 0


def _url_of(word: Word, host: str | None) -> str | None:
    word = (word or "").partition("#")[0]
    place = split_url(word if "://" in word else f"http://{word}")
    return f"{place[0]}{place[1]}" if place and place[0].host == host else None


def _aws_values(words: tuple[Word, ...], operation: str) -> dict[str, list[str]] | None:
    """Each option's values. None if some are not told."""
    options: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words[words.index(operation) + 1 :] if operation in words else [None]:
        if word is None or word.startswith(("file://", "fileb://")):
            return None
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            values = [] if _AWS_OWN_OPTIONS.fullmatch(name) else options.setdefault(name, [])
            if equals:
                values.append(value)
        else:
            values.append(word)
    return options


def _s3_permits(call: Call, verb: str) -> Iterator[Permit]:
    source, place = call.operands[0] or "", call.operands[-1] or ""
    if not place.startswith("s3://") or call.has("--recursive", "--force"):
        return
    place = place[5:]
    if verb == "cp" and source and not source.startswith("s3://"):
        folder = place.endswith("/") or "/" not in place
        place = f"{place.removesuffix('/')}/{os.path.basename(source)}" if folder else place
        yield Permit("s3:PutObject", "", values=tuple(sorted({place, *filter(None, call.values("--acl"))})))
    elif name := {"rm": "DeleteObject", "mb": "CreateBucket", "rb": "DeleteBucket"}.get(verb):
        yield Permit(f"s3:{name}", "", values=(place if verb == "rm" else place.rstrip("/"),))


def _aws_permits(call: Call) -> Iterator[Permit]:
    service, operation = [*call.title.split(), "", ""][1:3]
    if service == "s3":
        yield from _s3_permits(call, operation) if call.operands else ()
    elif (options := _aws_values(call.words, operation)) is not None:
        if service == "s3api":
            options["object"] = ["/".join(options.pop("--bucket", []) + options.pop("--key", []))]
        switches = [switch(name) for name, given in options.items() if not given]
        values = tuple(sorted({*leaves(list(options.values())), *switches} - {""}))
        name = operation.title().replace("-", "")
        yield Permit(f"{_AWS_SERVICES.get(service, service)}:{name}", "", values=values)


class RequestPredictor:
    """Serves one command."""

    def __init__(self, classification: Classification, context: ShellContext, roots: tuple[str, ...]) -> None:
        self._text = classification.text
        self._context = context
        self._roots = roots
        self._methods = dict(classification.methods)
        self._calls: dict[Effect, dict[Call, None]] = {}
        for call in classification.calls:
            self._calls.setdefault(call.effect, {})[call._replace(folders=tuple(call.folders))] = None
        self._ports = {call.effect.target: DEFAULT_PORTS.get(call.title) for call in classification.calls}
        # Whether files and refs will still be as they are now when the request is made.
        unchanging = (EffectKind.READ, EffectKind.FETCH, EffectKind.SEND)
        self._is_settled = all(effect.kind in unchanging for effect in classification.effects)

    def _folder(self, call: Call) -> str | None:
        """After `cd x;` there are two, and the first is where a cd that works leads."""
        folder = next(iter(call.folders), None)
        return None if folder is None else os.path.normpath(os.path.join(self._context.cwd, folder))

    def folders(self, effect: Effect) -> list[str]:
        return [folder for call in self._calls.get(effect, ()) if (folder := self._folder(call))]

    def words(self, effect: Effect) -> tuple[Word, ...]:
        return next((call.words for call in self._calls.get(effect, ())), ())

    def origin(self, host: str) -> str:
        """For a URL that is computed: the scheme and port that the text or a variable gives its host."""
        spelled = re.compile(rf"(?i)https?://{re.escape(host)}(?::\d+)?(?![\w.:@-])")
        texts = (self._text, *self._context.variables.values())
        place = next((split_url(found[0]) for text in texts if (found := spelled.search(text))), None)
        return str(place[0]) if place else ""

    def destinations(self, effect: Effect) -> list[Destination]:
        calls = self._calls.get(effect)
        if calls:
            return [destination for call in calls for destination in self._destinations_of(call)]
        # What `ssh host CMD` or `psql -c SQL` does there has no call of its own.
        if port := self._ports.get(effect.target):
            return [Destination(port=port)]
        start, end = effect.span
        return self._requests(
            effect, list(_QUOTED_URL.findall(self._text[start : min(end, start + _MAX_TEXT)]))
        )

    def _destinations_of(self, call: Call) -> list[Destination]:
        effect, program = call.effect, call.title.partition(" ")[0]
        if program in DEFAULT_PORTS:
            return [Destination(port=DEFAULT_PORTS[program])]
        preset = _PRESETS.get(program, "")
        is_write = effect.kind is EffectKind.SEND
        if preset == GIT_FORGE:
            return self._git_destinations(call) or [Destination(preset=preset)]
        if preset == AWS:
            endpoint = split_url((call.values("--endpoint-url") or [""])[-1] or "")
            return [
                Destination(
                    f"{endpoint[0]}/" if endpoint else "", AWS, tuple(_aws_permits(call)) if is_write else ()
                )
            ]
        if preset:
            urls = [
                url
                for word in call.words
                if word and (url := _url_of(word.partition("=")[2] or word, effect.target))
            ]
            permits = self._npm_permits(call) if is_write and call.title.endswith("npm publish") else ()
            return [Destination(urls[0] if urls else "", preset, permits)]
        words = [*call.operands, *call.values("--url")]
        if call.title == "curl":
            return self._requests(effect, words, self._curl_body(call))
        # wget and HTTPie, whose rules do not name the method.
        named = [found for word in call.words if (found := _METHOD_WORD.fullmatch(word or ""))]
        method = (named[0][1] or "POST") if named else ""
        return self._requests(effect, [word for word in words if word and "://" in word], method=method)

    def _requests(
        self, effect: Effect, words: list[Word], body: str = "", method: str = ""
    ) -> list[Destination]:
        method = self._methods.get(effect, method) if effect.kind is EffectKind.SEND else ""
        urls = [url for word in words if (url := _url_of(word, effect.target))]
        return [
            Destination(url, permits=(Permit(method, url, body=body),) if method else ()) for url in urls
        ] or [Destination()]

    def _curl_body(self, call: Call) -> str:
        """Its digest. Empty where the text does not settle the body."""
        words = [word or "" for word in call.words]
        if call.has("--form", "--upload-file", "--get", "--next") or any(
            "--data-u" in word for word in words
        ):
            return ""
        parts = [*call.values("--data"), *call.values("--json")]
        if len(parts) == 1 and parts[0] and parts[0].startswith("@") and "--data-raw" not in words:
            folder = self._folder(call)
            text = (
                self._context.read_script(os.path.join(folder, parts[0][1:]))
                if folder and self._is_settled
                else None
            )
            keeps_lines = call.has("--json") or "--data-binary" in words
            parts = [text if text is None or keeps_lines else re.sub(r"[\r\n]", "", text)]
        elif any(part is None or part.startswith("@") for part in parts):
            return ""
        told = [part for part in parts if part is not None]
        content = ("" if call.has("--json") else "&").join(told).encode(errors="surrogateescape")
        return hashlib.sha256(content).hexdigest() if len(told) == len(parts) else ""

    def _npm_permits(self, call: Call) -> tuple[Permit, ...]:
        """The URL is relative to the registry."""
        folder = self._folder(call)
        text = self._context.read_script(f"{folder}/package.json") if folder and not call.operands else None
        manifest = parse_json((text or "").removeprefix("\ufeff"))
        name = manifest.get("name") if isinstance(manifest, dict) else None
        if not isinstance(name, str) or not re.fullmatch(r"(?:@\w[\w.-]*/)?\w[\w.-]*", name, re.A):
            return ()
        return (Permit("PUT", "/" + quote(name, safe="@").replace("%2F", "%2f")),)

    def _git_destinations(self, call: Call) -> list[Destination]:
        verb = call.title.removeprefix("git ")
        if verb not in ("push", "fetch", "pull", "ls-remote", "clone") or call.has("--multiple"):
            return []
        repository = Repository.around(self._folder(call) or "/", self._roots)
        pushing = verb == "push"
        named = [*call.operands[:1], *call.values("--repo")]
        remote = named[0] if named else repository.default_remote(pushing)
        if remote is None or (not pushing and call.has("--all")):
            return []
        refs = self._pushed(call, repository, remote) if call.effect.kind is EffectKind.SEND else None
        options = call.values("--push-option")
        values = tuple(sorted(filter(None, options)))
        return [
            Destination(
                url,
                GIT_FORGE,
                (Permit(PUSH, url, refs, values),) if refs and len(values) == len(options) else (),
            )
            for url in remote_urls(repository, remote, pushing)
        ]

    def _pushed(self, call: Call, repository: Repository, remote: str) -> tuple[RefChange, ...]:
        """Empty if the refs cannot be told."""
        specs = list(call.operands[1:])
        if call.has("--all", "--branches"):
            specs += sorted(repository.refs_under("refs/heads/"))
        if call.has("--tags"):
            specs += sorted(repository.refs_under("refs/tags/"))
        if not specs and not call.has("--tags") and not repository.setting(f"remote.{remote}.push"):
            follows = repository.setting("push.default") in ("upstream", "tracking")
            upstream = repository.setting(f"branch.{repository.branch}.merge") if follows else ""
            specs = [f"HEAD:{upstream}" if upstream else "HEAD"]
        changes = [self._change(spec, call, repository) if spec else None for spec in specs]
        if None in changes or call.has("--mirror", "--prune"):
            return ()
        return tuple(dict.fromkeys(change for change in changes if change))

    def _change(self, spec: str, call: Call, repository: Repository) -> RefChange | None:
        source, colon, destination = spec.removeprefix("+").partition(":")
        if "*" in spec or not (source or destination):
            return None
        if call.has("--delete") or not source:
            return RefChange(destination or source, RefAction.DELETE)
        if source in ("HEAD", "@"):
            if not colon and (
                not repository.branch or (not self._is_settled and _SWITCHES_BRANCH.search(self._text))
            ):
                return None
            full = f"refs/heads/{repository.branch}" if repository.branch else "HEAD"
        else:
            spellings = (
                (source,) if source.startswith("refs/") else (f"refs/heads/{source}", f"refs/tags/{source}")
            )
            full = next((ref for ref in spellings if repository.tip(ref)), source)
        is_forced = spec.startswith("+") or call.has("--force", "--force-with-lease")
        tip = repository.tip(full) if self._is_settled else ""
        return RefChange(destination or full, RefAction.OVERWRITE if is_forced else RefAction.ADVANCE, tip)
