"""Which files and variables hold a secret.

A file is judged by its own name and content, never by its folder: the sandbox can rename a folder, but
not a file that is hidden from it.
"""

import re

HEAD_BYTES = 64 * 1024
# Test keys in installed packages are public, and there are thousands of files to pass over.
DEPENDENCY_FOLDERS = frozenset({"node_modules", "site-packages", "dist-packages"})

_TEMPLATE = re.compile(r"(?:^|[._-])(?:example|sample|template|tmpl|tpl|dist|defaults?|schema)(?:[._-]|$)")
_PRIVATE_KEY = rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----|PuTTY-User-Key-File-|AGE-SECRET-KEY-1"
_URL_PASSWORD = rb"://[^/\s:@]*:[^/\s@$]+@"
_GIT_CREDENTIAL = re.compile(
    rb"""(?imx)
      (?<=https://)[^/\s"]+@ | (?<=http://)[^/\s"]+@   # a token may stand where the user name does
    | (?<=://)[^/\s:@"]*:[^/\s"]+@
    | (?<![\w./-])(?:extraheader|\w*pass(?:word)?|\w*token|\w*secret|\w*api-?key)[ \t]*=(?:\\\n|[^\n])*
    | (?<![\w./-])helper[ \t]*=[ \t"]*!(?:\\\n|[^\n])*password=(?:\\\n|[^\n])*
    """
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
    (r"credentials(?:\.toml)?", rb"(?i)(?:secret_access_key|token|password)\s*[=:]"),
    (
        r".*(?:credential|secret|service.?account|adminsdk|key).*\.json",
        _PRIVATE_KEY + rb'|"(?:client_secret|refresh_token)"\s*:\s*"[^"]',
    ),
    (r"config\.json|\.dockercfg", rb'"auth"\s*:\s*"[A-Za-z0-9+/=]{8,}"'),
    (r"config|.*kubeconfig.*", rb"client-key-data:|\n\s+token: \S"),
)
SECRET_NAME = re.compile("|".join([*(name for name, _ in _RULES), _GIT_CONFIG_NAME]), re.I | re.S)

_SECRET_VARIABLE = re.compile(
    r"(?:^|_)(?:TOKEN|SECRET|PASS(?:WORD|WD|PHRASE)?|CREDENTIALS?|(?<!GPG_)KEY|APIKEY|PAT)(?:_|$)|PASSWORD$",
    re.I,
)
_SECRET_VALUE = re.compile(
    rb"\b(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|hf_|npm_(?!config)|AKIA|ASIA)[\w-]{16,}|"
    + _PRIVATE_KEY
    + b"|"
    + _URL_PASSWORD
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
    if _TEMPLATE.search(name):
        # example.com.key is no template.
        return not name.endswith(".json") and bool(re.match(rb"\W{0,3}(?:" + _PRIVATE_KEY + b")", head))
    if is_git_config(name, head):
        return without_git_credentials(head) != head
    return any(re.fullmatch(names, name, re.S) and re.search(content, head) for names, content in _RULES)


def variable_holds_secret(name: str, value: str) -> bool:
    return bool(
        value and (_SECRET_VARIABLE.search(name) or _SECRET_VALUE.search(value.encode(errors="replace")))
    )
