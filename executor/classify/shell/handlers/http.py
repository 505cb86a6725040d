"""HTTP clients, whose method follows from several flags at once."""

from __future__ import annotations

import json
import re

from executor.classify.shell.argv import GivenFlag
from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import CONTROL, CREATE, FETCH, OVERWRITE, READ, SEND
from executor.classify.shell.values import ANYTHING, Argument, host_of, is_exact, shown

_READING_METHODS = ("GET", "HEAD", "OPTIONS")
# Any other scheme, such as smtp, gopher or dict, delivers what its URL or input holds.
_READING_SCHEMES = ("", "http", "https", "ftp", "ftps", "sftp", "scp")


def _writing_flag(run: Invocation, body: GivenFlag | None) -> tuple[GivenFlag, str] | None:
    """The flag that makes the request a write, and the request's method."""
    methods = [given for given in run.flags if "-X" in given.flag.names and given.values]
    for given in run.flags:
        value = given.values[0].text if given.values else ""
        if "-X" in given.flag.names and value.upper() not in _READING_METHODS:
            return given, shown(value.upper())
        if "-H" in given.flag.names and re.match(r"(?i)x-(?:http-)?method", value):
            return given, "overriding"
    return (body, "POST") if body and (not methods or run.has("--next")) else None


def _send(run: Invocation, host: str | None, write: tuple[GivenFlag, str], where: str) -> None:
    flag, method = write
    run.host(SEND, host, flag.span, f"send a {method} request {where}")
    # Not one that is computed, or that a header overrides.
    if re.fullmatch("[A-Z]+", method):
        run.report.name_method(method)


def handle_curl(run: Invocation) -> None:
    body = run.has("--form", "--json") or (
        run.has("--data") if not run.has("--get") or run.has("--next") else None
    )
    upload = run.has("--upload-file", "--quote")
    write = (upload, "PUT") if upload else _writing_flag(run, body)
    for value in run.values("--data") + run.values("--json") + run.values("--form"):
        if file := re.match(r"(?:[\w-]*=?@|[\w-]+=<)([^;]+)", value.text):
            run.apply_role("read", [value.with_text(file[1])])
    for value in run.values("--write-out"):
        if "%output{" in value.text or value.text.startswith("@") or not value.literal:
            run.unknown(value.span, "with a format that can write files")
    urls = run.operands + run.values("--url")
    if write and write[1] == "POST" and _is_graphql_query(run, urls):
        write = None
    run.shell.spend(len(urls) * len(run.values("--proxy")))
    for url in urls:
        _request(run, url, write)
    _save(run, urls)


def _is_graphql_query(run: Invocation, urls: list[Argument]) -> bool:
    words = [*urls, *run.values("--data"), *run.values("--json")]
    if len(urls) != 1 or len(words) != 2 or not all(word.literal for word in words):
        return False
    if not re.fullmatch(r"https?://[^/?#]+(?:/api)?/graphql", urls[0].text) or run.has("--form", "--next"):
        return False
    if any(not re.match(r"(?i)(?!x-(?:http-)?method)[\w-]+:", header.text) for header in run.values("-H")):
        return False
    try:
        # As pairs, so that a repeated key is seen.
        fields = json.loads(words[1].text, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return False
    if not isinstance(fields, tuple):
        return False
    queries = [value for name, value in fields if name not in ("variables", "operationName")]
    return (
        "query" in dict(fields)
        and len(queries) == 1
        and not re.search("mutation|subscription", str(queries[0]))
    )


def _request(run: Invocation, url: Argument, write: tuple[GivenFlag, str] | None) -> None:
    scheme, found, rest = url.text.partition("://")
    scheme = scheme.lower() if found and "/" not in scheme else ""
    if url.text.lower().startswith("file:"):
        run.path(OVERWRITE if write else READ, url.with_text(rest or url.text[5:]))
        return
    if run.has("--unix-socket"):
        if write:
            run.report.add(CONTROL, None, write[0].span, f"send a {write[1]} request to a local service")
        return
    hosts = (
        [None]
        if run.has("--connect-to", "--resolve")
        else [host_of(url), *map(host_of, run.values("--proxy"))]
    )
    for host in hosts:
        if write:
            _send(run, host, write, "to {host}")
        else:
            run.host(FETCH if scheme in _READING_SCHEMES or not is_exact(scheme) else SEND, host, url.span)
    if not is_exact(scheme):
        run.unknown(url.span, "with a protocol that the text does not tell")


def _save(run: Invocation, urls: list[Argument]) -> None:
    files = [file for file in run.values("--output") if file.text != "-"]
    if by_url := run.has("--remote-name"):
        for url in urls:
            name = (
                ANYTHING
                if run.has("--remote-header-name")
                else re.split("[?#]", url.text)[0].rpartition("/")[2]
            )
            files.append(Argument(name or ANYTHING, by_url.span))
    folders = run.values("--output-dir")[-1:]
    for file in files:
        text = ANYTHING if re.search(r"#\d|[{\[]", file.text) else file.text
        for folder in folders:
            text = f"{folder.text}/{text}"
        run.path(CREATE if run.has("--no-clobber") else OVERWRITE, file.with_text(text))


def handle_gh_api(run: Invocation) -> None:
    fields = run.values("--field") + run.values("--raw-field")
    body = run.has("--field", "--raw-field", "--input")
    endpoint = run.operands[0] if run.operands else Argument("", run.span)
    write = _writing_flag(run, body)
    if endpoint.text == "graphql" and write and write[1] == "POST" and not run.has("--input"):
        queries = [
            field
            for field in fields
            if field.text.startswith("query=") or ANYTHING in field.text.split("=")[0]
        ]
        if queries and all(q.literal and not re.search(r"mutation|^query=@", q.text) for q in queries):
            write = None
    for host in [host_of(endpoint)] if "://" in endpoint.text else run.named_hosts():
        if write:
            _send(run, host, write, f"for {shown(endpoint.text)} to {{host}}")
        else:
            run.host(FETCH, host, run.span)
