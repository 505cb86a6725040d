"""The allow-lists.

A name belongs here only if it changes nothing outside the process whatever harmless values it is given,
and gives back only harmless values. That rules out anything that looks up an attribute or evaluates code
by a string: `operator.attrgetter`, `string.Formatter`, `typing.get_type_hints`, `DataFrame.query`.
"""

import builtins
import re
import sys

from executor.classify.python.recorder import qualified


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MEMBERS = {
    "builtins": """abs aiter all anext any ascii bin bool bytearray bytes callable chr classmethod complex
        dict divmod enumerate exit filter float format frozenset hash hex id input int isinstance issubclass
        iter len list map max memoryview min next object oct ord pow print property quit range repr reversed
        round set slice sorted staticmethod str sum tuple zip Ellipsis NotImplemented __name__ __file__
        __doc__ __debug__""",
    "abc": "ABC abstractmethod",
    "ast": """parse dump literal_eval unparse walk iter_child_nodes get_docstring get_source_segment
        Assign Attribute Call ClassDef Constant Expression FunctionDef Import ImportFrom Name Return""",
    "asyncio": "run sleep gather",
    "base64": """b64encode b64decode b32encode b32decode b16encode b16decode urlsafe_b64encode
        urlsafe_b64decode""",
    "binascii": "hexlify unhexlify crc32",
    "bisect": "bisect bisect_left bisect_right insort",
    "calendar": "isleap monthrange weekday timegm month_name day_name",
    "codecs": "encode decode",
    "collections": "Counter OrderedDict defaultdict deque namedtuple ChainMap",
    "contextlib": "suppress nullcontext",
    "copy": "copy deepcopy",
    "csv": """reader writer DictReader DictWriter QUOTE_ALL QUOTE_MINIMAL QUOTE_NONE QUOTE_NONNUMERIC""",
    "dataclasses": "dataclass field asdict astuple",
    "datetime": "date datetime time timedelta timezone UTC",
    "decimal": "Context Decimal getcontext localcontext ROUND_HALF_UP ROUND_HALF_EVEN ROUND_DOWN ROUND_UP",
    "difflib": "unified_diff context_diff ndiff get_close_matches SequenceMatcher",
    "email.message": "EmailMessage",
    "email.mime.text": "MIMEText",
    "enum": "Enum IntEnum StrEnum Flag IntFlag auto",
    "fnmatch": "fnmatch fnmatchcase filter translate",
    "fractions": "Fraction",
    "functools": "reduce partial cache lru_cache cached_property cmp_to_key total_ordering",
    "gzip": "compress decompress",
    "hashlib": "md5 sha1 sha224 sha256 sha384 sha512 sha3_256 blake2b blake2s new",
    "heapq": "heapify heappush heappop heappushpop heapreplace merge nlargest nsmallest",
    "hmac": "new compare_digest",
    "html": "escape unescape",
    "importlib.metadata": "version",
    "io": "StringIO BytesIO",
    "ipaddress": "ip_address ip_network",
    "itertools": """accumulate batched chain combinations combinations_with_replacement compress count cycle
        dropwhile filterfalse groupby islice pairwise permutations product repeat starmap takewhile tee
        zip_longest""",
    "json": "load loads dump dumps JSONDecodeError",
    "keyword": "iskeyword kwlist",
    "mimetypes": "guess_type guess_extension",
    "numpy": """abs absolute all allclose any append arange argmax argmin argsort around array array_equal
        asarray average bincount bool_ ceil clip column_stack complex128 concatenate corrcoef cos
        count_nonzero cov cross cumprod cumsum datetime64 diag diff dot dtype e exp expand_dims eye finfo
        float16 float32 float64 floor full histogram hstack identity iinfo inf int8 int16 int32 int64 interp
        isclose isfinite isin isinf isnan isnat isscalar issubdtype linspace log log2 log10 logical_and
        logical_not logical_or matmul max maximum mean median meshgrid min minimum nan nanmax nanmean nanmin
        nansum newaxis nonzero ones ones_like outer percentile pi power prod quantile ravel repeat reshape
        result_type round searchsorted shape sign sin sort sqrt square squeeze stack std sum tan tanh tile
        timedelta64 trace transpose uint8 uint16 uint32 uint64 unique var vstack where zeros zeros_like
        atleast_1d atleast_2d take""",
    "numpy.linalg": "det eig eigh inv lstsq matrix_rank norm pinv qr solve svd",
    "numpy.random": "choice default_rng normal permutation rand randint randn random seed shuffle uniform",
    "operator": "add and_ eq ge getitem gt itemgetter le lt mod mul ne neg not_ or_ sub truediv xor",
    "os": """getcwd getenv getpid getppid getuid geteuid getgid cpu_count uname urandom strerror fsencode
        fsdecode fspath sep linesep pathsep curdir pardir name devnull R_OK W_OK X_OK F_OK""",
    "os.environ": "get items keys values copy",
    "os.path": """abspath basename commonpath commonprefix dirname expanduser expandvars isabs join normpath
        realpath relpath sep split splitext""",
    "packaging.version": "Version parse",
    "pandas": """DataFrame Series Index Categorical Timestamp Timedelta NA NaT concat cut date_range
        get_dummies isna isnull merge notna notnull qcut to_datetime to_numeric to_timedelta unique""",
    "platform": """machine node platform python_implementation python_version python_version_tuple release
        system version""",
    "pprint": "pformat pp pprint",
    "random": "Random choice choices gauss randint random randrange sample seed shuffle uniform",
    "re": """compile escape findall finditer fullmatch match search split sub subn error A ASCII DOTALL I
        IGNORECASE M MULTILINE S U UNICODE VERBOSE X""",
    "secrets": "choice randbelow token_bytes token_hex token_urlsafe",
    "shlex": "join quote split",
    "shutil": "which disk_usage get_terminal_size copyfileobj",
    "socket": "gethostname AF_INET AF_INET6 SOCK_STREAM SOCK_DGRAM",
    "stat": "S_IMODE S_ISDIR S_ISREG S_ISLNK S_IEXEC S_IXUSR S_IXGRP S_IXOTH filemode",
    "statistics": "fmean mean median mode pstdev pvariance quantiles stdev variance",
    "string": """Template ascii_letters ascii_lowercase ascii_uppercase capwords digits hexdigits printable
        punctuation whitespace""",
    "struct": "calcsize pack unpack unpack_from",
    "subprocess": "PIPE STDOUT DEVNULL",
    "sys": """argv byteorder exit float_info getdefaultencoding getfilesystemencoding getrecursionlimit
        getsizeof maxsize platform prefix stderr stdin stdout version version_info""",
    "tempfile": "gettempdir",
    "textwrap": "dedent fill indent shorten wrap",
    "time": "ctime gmtime localtime mktime monotonic perf_counter sleep strftime strptime time time_ns",
    "tomllib": "load loads",
    "traceback": "format_exc print_exc",
    "typing": "Any Callable Dict Iterable Iterator List NamedTuple Optional Sequence Set Tuple TypeVar Union",
    "unicodedata": "category combining decomposition east_asian_width lookup name normalize",
    "urllib.parse": """parse_qs parse_qsl quote quote_plus unquote unquote_plus urlencode urljoin urlparse
        urlsplit urlunparse urlunsplit""",
    "uuid": "UUID uuid4 uuid5",
    "warnings": "warn",
    "xml.etree.ElementTree": "fromstring tostring",
    "yaml": "safe_load safe_load_all safe_dump dump",
    "zlib": "compress crc32 decompress",
    "zoneinfo": "ZoneInfo",
    # Methods of the objects that the handlers return, whose effects were counted when they were made.
    "archive()": "close getmembers getnames infolist namelist printdir read testzip write writestr add",
    "ftp()": "close cwd login nlst pwd quit",
    "http_client()": "close aclose headers.update",
    "http_connection()": "close getresponse",
    "process()": "communicate kill pid poll returncode stderr stdin stdout terminate wait",
    "smtp()": "close ehlo login quit starttls",
    "socket()": "close recv send sendall settimeout",
    "urllib.request.Request()": "add_header",
}
_NAMES = frozenset(name for module, members in _MEMBERS.items() for name in qualified(module, members)) | {
    f"builtins.{name}"
    for name, value in vars(builtins).items()
    if isinstance(value, type) and issubclass(value, BaseException)
}
_WHOLE_MODULES = frozenset({"math", "cmath", "errno"})

# They look at an argument and keep no hold on it, so even a module or `os.remove` may be passed.
INSPECTORS = frozenset(
    qualified("builtins", "ascii callable dir hasattr id isinstance issubclass len print repr str type")
    + qualified("inspect", "getdoc getfile getsource getsourcefile isclass isfunction ismodule")
)
# Changing one of these would change what later code means, but their contents are plain text.
TEXT_COLLECTIONS = frozenset({"os.environ", "sys.path"})
COPIERS = frozenset(qualified("builtins", "dict list set sorted tuple"))
# They return the function or class that they are given, or something that does no more.
DECORATORS = frozenset(
    qualified("builtins", "classmethod property staticmethod")
    + qualified("functools", "cache cached_property lru_cache partial total_ordering")
    + qualified("collections", "namedtuple")
    + qualified("dataclasses", "dataclass")
    + qualified("abc", "abstractmethod")
)

# No object from these packages has a public attribute that does harm, so with them alone the code's own
# attribute names need no list.
PLAIN_PACKAGES = _words(
    """__future__ abc base64 bisect cmath collections copy csv dataclasses datetime decimal difflib enum
    fractions functools hashlib heapq itertools json math operator pprint random re statistics string struct
    sys textwrap time typing unicodedata"""
)
_THIRD_PARTY = _words(
    """httpx numpy numpy.linalg numpy.random packaging packaging.version pandas requests requests.exceptions
    yaml"""
)
_ACTS_ON_IMPORT = frozenset({"antigravity", "idlelib", "test", "turtledemo", "__phello__"})

# The ways to frames, classes, a field's annotation, and the owner that an AttributeError holds.
_INTROSPECTION = re.compile(r"_|(?:gi|cr|ag|tb|f|co)_|(?:mro|obj|type|format|format_map)\Z")
DESCRIPTIONS = frozenset({"__name__", "__qualname__", "__doc__", "__module__", "__version__", "__file__"})
# None of these is handed an operand by a reflected operator, or tells `copy` and `match` what to look up.
DEFINABLE = frozenset(
    f"__{name}__"
    for name in _words("""add all bool call contains doc enter eq exit ge getitem gt hash init iter
    le len lt mul ne neg next post_init repr setitem slots str sub truediv version""")
)

_ATTRIBUTES = _words(
    # text, bytes, numbers
    """as_integer_ratio as_tuple bit_count bit_length capitalize casefold center conjugate count decode
    denominator encode endswith expandtabs find from_bytes fromhex hex imag index is_integer isalnum isalpha
    isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join ljust
    lower lstrip maketrans normalize numerator partition quantize real removeprefix removesuffix replace
    rfind rindex rjust rpartition rsplit rstrip split splitlines startswith strip swapcase title to_bytes
    translate upper zfill """
    # collections
    """add append appendleft clear copy difference discard elements extend from_iterable fromkeys get insert
    intersection isdisjoint issubset issuperset items keys most_common move_to_end pop popitem popleft remove
    reverse rotate setdefault sort symmetric_difference union update values """
    # patterns, digests, dates
    """digest end expand findall finditer flags fullmatch group groupdict groups hexdigest lastgroup match
    pattern ratio search span start string sub subn substitute astimezone combine date day days fromisoformat
    fromtimestamp hour isoformat isoweekday microsecond minute month now second seconds strftime strptime
    time timestamp today total_seconds tzinfo utc utcnow weekday year """
    # open files, paths, processes, errors
    """buffer close closed encoding fieldnames flush getvalue isatty mode name read readline readlines seek
    tell write writeheader writelines writerow writerows absolute as_posix as_uri exists expanduser
    is_absolute is_dir is_file is_relative_to is_symlink joinpath parent parents parts path relative_to
    resolve st_ctime st_mode st_mtime st_size stat stem suffix suffixes with_name with_stem with_suffix
    file_size filename free total used args check_returncode errno major micro minor msg output returncode
    stderr stdout strerror """
    # responses, URLs, messages
    """code content fragment getcode getheader getheaders headers hostname iter_content iter_lines json netloc
    ok port raise_for_status reason scheme set_content status status_code text url """
    # syntax trees, XML
    """arg attr attrib body col_offset decorator_list end_lineno findtext func getroot id iter lineno module
    names tag targets value """
    # arrays and tables
    """T abs all any argmax argmin argsort astype at clip columns contains corr cumsum describe diff dot drop
    drop_duplicates dropna dt dtype dtypes duplicated empty fillna first flatten groupby head iat idxmax
    idxmin iloc info integers isin isna isnull item itemsize iterrows itertuples kind last len loc map max
    mean median melt merge min nbytes ndim nlargest normal notna notnull nsmallest nunique prod quantile random
    rank ravel rename reset_index reshape round sample select_dtypes set_index shape shift size
    sort_index sort_values squeeze std str sum tail to_dict to_frame to_list to_numpy tolist transpose unique
    unstack value_counts var where"""
)


def is_harmless(name: str) -> bool:
    module, _, member = name.rpartition(".")
    return name in _NAMES or (module in _WHOLE_MODULES and not member.startswith("_"))


def is_harmless_attribute(name: str, *, plain: bool) -> bool:
    return name in _ATTRIBUTES or name in DESCRIPTIONS or (plain and not _INTROSPECTION.match(name))


def is_harmless_import(module: str) -> bool:
    parts = module.split(".")
    if "__main__" in parts or not _ACTS_ON_IMPORT.isdisjoint(parts):
        return False
    return module in _THIRD_PARTY or parts[0] in sys.stdlib_module_names
