"""Which files and variables hold a secret.

These rules go by a file's name and the start of its content. `scanning` finds secrets in any other text.
"""

import re

from executor.secrets import patterns

HEAD_BYTES = 64 * 1024
# Test keys in installed packages are public, and there are thousands of files to pass over.
DEPENDENCY_FOLDERS = frozenset({"node_modules", "site-packages", "dist-packages"})

TEMPLATE_NAME = re.compile(
    r"(?:^|[._-])(?:example|sample|template|tmpl|tpl|dist|defaults?|schema)(?:[._-]|$)"
)
_PRIVATE_KEY = patterns.PRIVATE_KEY.encode()
_URL_PASSWORD = patterns.URL_PASSWORD.encode()
_NAME_ENDINGS = patterns.NAME_ENDINGS.encode()
_GIT_CREDENTIAL = re.compile(
    rb"""(?imx)
      (?<=https://)[^/\s"]+@ | (?<=http://)[^/\s"]+@   # a token may stand where the user name does
    | (?<=://)[^/\s:@"]*:[^/\s"]+@
    | (?<![\w./-])(?:extraheader|(?:\w[\w-]*)?(?:pass|%s))[ \t]*=(?:\\\n|[^\n])*
    | (?<![\w./-])helper[ \t]*=[ \t"]*!(?:\\\n|[^\n])*password=(?:\\\n|[^\n])*
    """
    % _NAME_ENDINGS
)
_GIT_CONFIG_NAME = r"config|config\.worktree|.*\.gitconfig|git-credentials-.*\.config"

# (name, what the content must hold). Names are matched in lower case.
_RULES = (
    (r"\.env|\.env[._-].*|.+\.env|\.dev\.vars|\.flaskenv", rb""),
    (r"[._]netrc|\.pgpass|\.git-credentials|\.vault-token|\.s3cfg|master\.key", rb""),
    (r"secrets\.(?:ya?ml|toml)|.+\.tfstate(?:\.backup)?", rb""),
    (r".+\.(?:p12|pfx|jks|keystore|kdbx)", rb""),
    (
        r"id_[^.]+|.*_(?:rsa|dsa|ecdsa|ed25519)|(?:.*[._-])?key|keys\.txt|.+\.(?:pem|ppk|p8|asc|priv)",
        _PRIVATE_KEY,
    ),
    (r"\.npmrc|\.yarnrc\.yml", rb"(?i)(?:_auth(?:token)?|_password|npmAuthToken)\s*[=:]\s*[\"']?[^\s$\"']"),
    (r"\.pypirc|\.my\.cnf|pip\.conf", rb"(?i)password\s*[=:]\s*\S|" + _URL_PASSWORD),
    (r"credentials(?:\.toml)?", rb"(?i)(?:%s)\s*[=:]" % _NAME_ENDINGS),
    (
        r".*(?:credential|secret|service.?account|adminsdk|key).*\.json",
        _PRIVATE_KEY + rb'|"(?:client_secret|refresh_token)"\s*:\s*"[^"]',
    ),
    (r"config\.json|\.dockercfg", rb'"auth"\s*:\s*"[A-Za-z0-9+/=]{8,}"'),
    (r"config|.*kubeconfig.*", rb"client-key-data:|\n\s+token: \S"),
)
SECRET_NAME = re.compile("|".join([*(name for name, _ in _RULES), _GIT_CONFIG_NAME]), re.I | re.S)

_SECRET_VARIABLE = re.compile(
    rf"(?:^|_)(?!(?<=GPG_)KEY)(?:{patterns.NAME_ENDINGS}|{patterns.NAME_WORDS})(?:_|$)"
    rf"|(?:{patterns.NAME_ENDINGS})$",
    re.I,
)
# Stricter at a token's edges than redaction is: a host or folder that is taken for one would stop a sandbox.
_SECRET_VALUE = re.compile(
    rf"\b(?:(?:{patterns.TOKEN_PREFIXES})[\w-]{{16}}|{patterns.WHOLE_TOKENS})"
    rf"|{patterns.PRIVATE_KEY}|{patterns.URL_PASSWORD}",
    re.A,
)


def is_git_config(name: str, head: bytes) -> bool:
    return bool(re.fullmatch(_GIT_CONFIG_NAME, name.lower()) and re.search(rb"(?m)^\s*\[[\w.-]+[\] ]", head))


def without_git_credentials(config: bytes) -> bytes:
    return _GIT_CREDENTIAL.sub(b"", config)


def holds_secret(name: str, head: bytes) -> bool:
    """Judge a file by its base name and its first HEAD_BYTES."""
    name = name.lower()
    if not SECRET_NAME.fullmatch(name):
        return False
    if TEMPLATE_NAME.search(name):
        # example.com.key is no template.
        return not name.endswith(".json") and bool(re.match(rb"\W{0,3}(?:" + _PRIVATE_KEY + b")", head))
    if is_git_config(name, head):
        return without_git_credentials(head) != head
    return any(re.fullmatch(names, name, re.S) and re.search(content, head) for names, content in _RULES)


def variable_holds_secret(name: str, value: str) -> bool:
    return bool(value and (_SECRET_VARIABLE.search(name) or _SECRET_VALUE.search(value)))
