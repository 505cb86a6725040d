"""Archivers and compressors, where the mode decides whether a name is read or written."""

from __future__ import annotations

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import CHANGE, CREATE, DELETE, OVERWRITE, READ
from executor.classify.shell.values import ANYTHING, Argument, is_remote

_SUFFIXES = {"ip2": ".bz2", "xz": ".xz", "lzma": ".lzma", "zstd": ".zst", "compress": ".Z"}
_TAR_SUFFIXES = (".tgz", ".taz", ".tbz", ".tbz2", ".txz", ".tlz", ".tzst")


def handle_tar(run: Invocation) -> None:
    writes = run.has("-c", "--delete")
    appends = run.has("-r", "-u", "-A")
    for archive in run.values("-f"):
        if is_remote(archive.text) and not run.has("--force-local"):
            run.apply_role("send" if writes or appends else "fetch", [archive])
        elif archive.text != "-":
            run.path(OVERWRITE if writes else CHANGE if appends else READ, archive)
    folders = run.values("-C")
    if run.has("-x") and not run.has("-O"):
        _extract(run, folders, keeps=bool(run.has("-k")), anywhere=bool(run.has("-P", "-T")))
    if run.has("-c") or appends:
        # -C moves only the names that follow it, and a list of names can hold one too.
        untold = folders or run.has("-T")
        for member in [Argument(ANYTHING, run.span)] if untold else run.operands:
            run.path(DELETE if run.has("--remove-files") else READ, member)
    if not (writes or appends or run.has("-x", "-t", "-d")):
        run.unknown(run.span, "in a mode that the text does not tell")


def handle_cpio(run: Invocation) -> None:
    for archive in run.values("-F"):
        if is_remote(archive.text):
            run.apply_role("send" if run.has("-o") else "fetch", [archive])
        else:
            run.path(OVERWRITE if run.has("-o") else READ, archive)
    if run.has("-p"):
        _extract(run, run.operands, keeps=False, anywhere=bool(run.has("-D")))
    elif run.has("-i") and not run.has("-t", "--to-stdout"):
        _extract(run, run.values("-D"), keeps=False, anywhere=not run.has("--no-absolute-filenames"))
    elif not run.has("-o", "-t", "-i"):
        run.unknown(run.span, "in a mode that the text does not tell")


def _extract(run: Invocation, folders: list[Argument], keeps: bool, anywhere: bool) -> None:
    kind = CREATE if keeps and not run.possible_flag else OVERWRITE
    if anywhere or len(folders) > 1:
        run.path(kind, Argument(ANYTHING, run.span), "unpack files wherever their names lead")
    else:
        run.path(kind, folders[0] if folders else Argument(".", run.span), "unpack files into {}")


def handle_compressor(run: Invocation) -> None:
    """gzip and its kin replace each file with a new one, and replace no other unless forced."""
    files = [file for file in run.operands if file.text != "-"]
    name = run.command.name
    if run.has("-c", "-t", "-l") or name.endswith("cat"):
        run.apply_role("read", files)
        return
    keeps = run.has("-k") or ("zstd" in name and not run.has("--rm"))
    expands = run.has("-d") or (name.startswith(("un", "gun", "bun")) and not run.has("-z"))
    suffix = next((suffix for part, suffix in _SUFFIXES.items() if part in name), ".gz")
    for file in files:
        run.path(READ if keeps else DELETE, file, "" if keeps else "replace {} with a new file")
        if not run.has("-o"):
            told = not run.has("-r", "-S", "-N", "-F")
            result = _expanded(file.text, suffix) if expands else file.text + suffix
            run.path(OVERWRITE if run.has("-f") else CREATE, file.with_text(result if told else ANYTHING))


def _expanded(name: str, suffix: str) -> str:
    if name.endswith(_TAR_SUFFIXES):
        return name.rpartition(".")[0] + ".tar"
    return name.removesuffix(suffix) if name.endswith(suffix) else ANYTHING
