"""Library functions and methods that name, read or write files."""

import glob
import posixpath

from executor.classify.python.network import request
from executor.classify.python.recorder import CallSite, Handler, handled_by
from executor.classify.python.values import (
    FALSE,
    HOLE,
    HOME,
    SOME_PATH,
    UNTRACKED,
    Value,
    ValueKind,
    constant,
    derive,
    expand_home,
    is_spelled,
    join_paths,
    library,
    matches,
    parent,
)
from executor.model.effects import EffectKind

READ, CREATE, CHANGE = EffectKind.READ, EffectKind.CREATE, EffectKind.CHANGE
OVERWRITE, DELETE = EffectKind.OVERWRITE, EffectKind.DELETE

# An open file needs no watching: opening it has accounted for all that its mode allows, but `truncate`.
OPEN_FILE = Value(ValueKind.UNTRACKED, name="file")
_HERE = constant(".")
_STREAMS = frozenset({"/dev/null", "/dev/stdout", "/dev/stderr"})
_PATH_KEYWORDS = (
    *("path", "name", "file", "filename", "fname", "top", "fid", "buf", "io"),
    *("path_or_buf", "filepath_or_buffer", "excel_writer"),
)


def _path(call: CallSite, position: int = 0, *keywords: str) -> Value:
    value = call.required(position, *(keywords or _PATH_KEYWORDS))
    # A number is a file descriptor, and `dir_fd` moves the folder that a name is relative to.
    if value.kind is ValueKind.CONSTANT or any(keyword.endswith("dir_fd") for keyword in call.keywords):
        return UNTRACKED
    return value


def _acts(kind: EffectKind, verb: str | None = None) -> Handler:
    return lambda call: call.path(kind, _path(call), verb)


def _open(call: CallSite, path: Value, mode: Value | None) -> Value:
    modes = ("r",) if mode is None else mode.texts
    for text in modes:
        if not is_spelled(text) or (mode is not None and mode.pattern):
            call.unknown("open a file in a mode that is only known at run time")
        elif _STREAMS.issuperset(path.texts):
            continue
        elif "w" in text or ("+" in text and "r" in text):
            call.path(OVERWRITE, path)
        elif "a" in text:
            call.path(CHANGE, path, "append to")
        else:
            call.path(CREATE if "x" in text else READ, path)
    return OPEN_FILE


def _open_function(call: CallSite) -> Value:
    return _open(call, _path(call), call.argument(1, "mode"))


def _open_archive(call: CallSite) -> Value:
    mode = call.argument(1, "mode")
    # What follows the first letter names the compression: "r:xz".
    _open(call, _path(call), mode and derive(ValueKind.TEXT, lambda text: text[:1], mode))
    return library("archive()")


def _extract(call: CallSite) -> None:
    call.path(OVERWRITE, UNTRACKED, "unpack an archive over")


def _move(call: CallSite, source: Value, destination: Value) -> None:
    call.path(DELETE, source, "move away")
    call.path(OVERWRITE, destination)


def _copy(call: CallSite, source: Value, destination: Value) -> None:
    call.path(READ, source)
    call.path(OVERWRITE, destination)


def _copy_tree(call: CallSite) -> None:
    merges = call.argument(6, "dirs_exist_ok") not in (None, FALSE)
    call.path(READ, _path(call, 0, "src"))
    call.path(OVERWRITE if merges else CREATE, _path(call, 1, "dst"))


def _list_folder(call: CallSite) -> None:
    call.path(READ, _HERE if call.argument(0, *_PATH_KEYWORDS) is None else _path(call), "list")


def _glob(call: CallSite) -> Value | None:
    if call.argument(None, "root_dir", "dir_fd"):
        call.path(READ, UNTRACKED, "list")
        return None
    found = matches(ValueKind.TEXT, derive(ValueKind.TEXT, str, call.required(0, "pathname")))
    call.path(READ, found.items[0], "list")
    return found


def _temporary(call: CallSite) -> None:
    call.add(CREATE, "create a temporary file or folder")


def _joins(kind: ValueKind) -> Handler:
    return lambda call: Value(kind) if call.spread else join_paths(kind, *call.positional)


def _read_table(call: CallSite) -> None:
    """pandas takes a URL wherever it takes a path, and expands a tilde."""
    source = _path(call)
    if any("://" in text for text in source.texts):
        request(call, "GET", source)
    elif source != OPEN_FILE:
        call.path(READ, derive(ValueKind.TEXT, expand_home, source))


def _read_array(call: CallSite) -> None:
    if any("://" in text for text in _path(call).texts):
        call.unknown("download a file into the working folder")
    call.path(READ, _path(call))


def _load_array(call: CallSite) -> None:
    if call.argument(2, "allow_pickle") not in (None, FALSE):
        call.unknown("load a pickle, which can run any code")
    mode = call.argument(1, "mmap_mode")
    _open(call, _path(call), mode)


def _saves_array(suffix: str) -> Handler:
    def add_suffix(text: str) -> str:
        return text if text.endswith(suffix) else text + suffix

    return lambda call: call.path(OVERWRITE, derive(ValueKind.TEXT, add_suffix, _path(call)))


def _write_table(call: CallSite) -> None:
    """Without a destination, these methods return the text."""
    destination = call.argument(0, *_PATH_KEYWORDS)
    if destination is None or destination == OPEN_FILE or destination.name in ("sys.stdout", "sys.stderr"):
        return
    if any("://" in text for text in destination.texts):
        request(call, "PUT", destination)
    else:
        call.path(OVERWRITE, derive(ValueKind.TEXT, expand_home, destination))


def _as_text(call: CallSite) -> Value | None:
    value = call.required(0)
    return value._replace(kind=ValueKind.TEXT) if value.kind in (ValueKind.TEXT, ValueKind.PATH) else None


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(
        ("builtins.open", "io.open", "io.FileIO", "codecs.open", "gzip.open", "bz2.open", "lzma.open"),
        _open_function,
    ),
    **dict.fromkeys(("zipfile.ZipFile", "tarfile.open"), _open_archive),
    **handled_by(_extract, "archive()", "extract extractall"),
    "shutil.unpack_archive": _extract,
    "shutil.make_archive": lambda call: call.path(OVERWRITE, UNTRACKED, "write an archive to"),
    **handled_by(_acts(DELETE), "os", "remove unlink rmdir removedirs"),
    "shutil.rmtree": _acts(DELETE),
    **handled_by(_acts(CREATE), "os", "mkdir makedirs mkfifo"),
    **handled_by(lambda call: call.path(CREATE, _path(call, 1, "dst")), "os", "symlink link"),
    **handled_by(_acts(CHANGE, "change the attributes of"), "os", "chmod chown lchown utime"),
    "os.truncate": _acts(OVERWRITE, "truncate"),
    **dict.fromkeys(
        ("os.rename", "os.renames", "os.replace", "shutil.move"),
        lambda call: _move(call, _path(call, 0, "src", "old"), _path(call, 1, "dst", "new")),
    ),
    **handled_by(
        lambda call: _copy(call, _path(call, 0, "src"), _path(call, 1, "dst")),
        "shutil",
        "copy copy2 copyfile",
    ),
    "shutil.copytree": _copy_tree,
    **handled_by(_list_folder, "os", "listdir scandir walk"),
    **handled_by(_acts(READ, "look at"), "os", "stat lstat access readlink statvfs"),
    **handled_by(
        _acts(READ, "look at"),
        "os.path",
        "exists lexists isfile isdir islink getsize getmtime getctime getatime",
    ),
    **handled_by(_glob, "glob", "glob iglob"),
    **handled_by(
        _temporary, "tempfile", "mkdtemp mkstemp TemporaryFile NamedTemporaryFile TemporaryDirectory"
    ),
    "os.path.join": _joins(ValueKind.TEXT),
    "os.path.dirname": lambda call: derive(ValueKind.TEXT, parent, _path(call)),
    "os.path.expanduser": lambda call: derive(ValueKind.TEXT, expand_home, _path(call)),
    **dict.fromkeys(("builtins.str", "os.fspath"), _as_text),
    **handled_by(_joins(ValueKind.PATH), "pathlib", "Path PosixPath PurePath PurePosixPath"),
    "pathlib.Path.home": lambda call: Value(ValueKind.PATH, (HOME,)),
    "pathlib.Path.cwd": lambda call: SOME_PATH,
    **handled_by(
        _read_table, "pandas", "read_csv read_table read_fwf read_json read_excel read_parquet read_feather"
    ),
    "pandas.read_pickle": lambda call: call.unknown("load a pickle, which can run any code"),
    **handled_by(_read_array, "numpy", "loadtxt genfromtxt fromfile"),
    "numpy.load": _load_array,
    "numpy.save": _saves_array(".npy"),
    **handled_by(_saves_array(".npz"), "numpy", "savez savez_compressed"),
    "numpy.savetxt": _acts(OVERWRITE),
    "matplotlib.pyplot.savefig": _acts(OVERWRITE),
    "xml.etree.ElementTree.parse": lambda call: call.path(READ, _path(call, 0, "source")),
}


def _on_receiver(kind: EffectKind, verb: str | None = None) -> Handler:
    return lambda call: call.path(kind, call.receiver, verb)


def _globs(prefix: str) -> Handler:
    def handler(call: CallSite) -> Value:
        call.path(READ, call.receiver, "list")
        folder = derive(ValueKind.TEXT, glob.escape, call.receiver)
        pattern = call.argument(0, "pattern") or constant("*")
        return matches(ValueKind.PATH, join_paths(ValueKind.PATH, folder, constant(prefix), pattern))

    return handler


def _renames(call: CallSite) -> Value:
    _move(call, call.receiver, _path(call, 0, "target", "target_dir"))
    return SOME_PATH


def _with_name(text: str, name: str) -> str:
    return posixpath.join(parent(text), name)


def _with_suffix(text: str, suffix: str) -> str:
    return posixpath.splitext(text)[0] + suffix if is_spelled(text) else HOLE


# Whatever has a method of one of these names is taken for a path, a table or an array.
METHODS: dict[str, Handler] = {
    **dict.fromkeys(("read_text", "read_bytes"), _on_receiver(READ)),
    **dict.fromkeys(("write_text", "write_bytes"), _on_receiver(OVERWRITE)),
    **dict.fromkeys(("unlink", "rmdir"), _on_receiver(DELETE)),
    **dict.fromkeys(("mkdir", "touch", "symlink_to", "hardlink_to"), _on_receiver(CREATE)),
    **dict.fromkeys(("chmod", "lchmod"), _on_receiver(CHANGE, "change the attributes of")),
    **dict.fromkeys(("glob", "iterdir"), _globs("")),
    "rglob": _globs("**"),
    "truncate": lambda call: call.path(OVERWRITE, UNTRACKED, "truncate"),
    **dict.fromkeys(
        (
            *("to_csv", "to_json", "to_excel", "to_parquet", "to_feather", "to_pickle", "to_html"),
            *("to_markdown", "to_latex", "to_string", "tofile"),
        ),
        _write_table,
    ),
}

# These names mean something else on other types.
PATH_METHODS: dict[str, Handler] = {
    "open": lambda call: _open(call, call.receiver, call.argument(0, "mode")),
    **dict.fromkeys(("rename", "replace", "move", "move_into"), _renames),
    **dict.fromkeys(
        ("copy", "copy_into"), lambda call: _copy(call, call.receiver, _path(call, 0, "target", "target_dir"))
    ),
    **dict.fromkeys(("exists", "is_file", "is_dir", "stat"), _on_receiver(READ, "look at")),
    "joinpath": lambda call: (
        SOME_PATH if call.spread else join_paths(ValueKind.PATH, call.receiver, *call.positional)
    ),
    "expanduser": lambda call: derive(ValueKind.PATH, expand_home, call.receiver),
    "with_name": lambda call: derive(ValueKind.PATH, _with_name, call.receiver, call.required(0, "name")),
    "with_suffix": lambda call: derive(
        ValueKind.PATH, _with_suffix, call.receiver, call.required(0, "suffix")
    ),
    **dict.fromkeys(("resolve", "absolute", "relative_to"), lambda call: SOME_PATH),
}
