"""What a secret is called, what it looks like, and how it may be encoded.

Detection, redaction and masking all build on these, so that what one knows for a secret, the others do too.
Start each alternative with a plain character, which lets a search skip most of a text.
"""

import base64
import json
import re
import shlex
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

# Names, in any case. These tell of a secret at the end of any name: PGPASSWORD, authToken.
NAME_ENDINGS = r"pass(?:word|wd|phrase)|_pwd|secret(?:[_-]?key)?|token|a(?:pi|ccess)[_-]?key|private[_-]?key"
# These do so only as a word of their own: DB_PASS, but not BYPASS.
NAME_WORDS = r"pass|pat|key|credentials?"
# These do so in a URL's query, since a signed link is a credential too.
QUERY_WORDS = r"sig|jwt|pwd"

# What logs and diffs show in a secret's place.
MARK = "[redacted]"
# What the sandbox reads in a secret value's place.
STAND_IN = "executor-placeholder"

# What the tokens of well-known services start with. At least 16 characters follow.
TOKEN_PREFIXES = (
    r"gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|sk-|sk_(?:live|test)_|rk_(?:live|test)_|whsec_|hf_"
    r"|pypi-Ag|AIza|ya29\.|dop_v1_|shpat_|SG\.|AGE-SECRET-KEY-"
    r"|glrt-|gldt-|gsk_|GOCSPX-|sbp_|sb_secret_|shpss_|sntrys_|sq0atp-|sq0csp-|dckr_pat_|hvs\.|lin_api_|PMAK-|xkeysib-"
)
# Tokens whose start is too common to go by: npm's, AWS key ids, and JSON web tokens.
WHOLE_TOKENS = r"npm_[A-Za-z0-9]{30,}+|(?:AKIA|ASIA)[A-Z0-9]{16}|(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+"
PRIVATE_KEY = r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----|PuTTY-User-Key-File-|AGE-SECRET-KEY-1"
URL_PASSWORD = r"://[^/\s:@]*:[^/\s@$]+@"


def without_login(url: str) -> str:
    """The user name goes too, since a token may stand in its place."""
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


def _base64_cores(secret: bytes) -> Iterator[str]:
    """The part of its encoding that does not depend on its neighbours, for each of three offsets."""
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + secret).decode()
        core = encoded[(offset * 4 + 2) // 3 : (offset + len(secret)) * 4 // 3]
        yield from (core, core.replace("+", "-").replace("/", "_"))


def spellings(secret: str, shortest: int) -> set[str]:
    """The secret itself, and each of its escaped or encoded forms that has at least `shortest` characters."""
    raw, in_json = secret.encode(errors="surrogateescape"), json.dumps(secret)[1:-1]
    escaped = (
        in_json,
        in_json.replace("/", "\\/"),
        shlex.quote(secret).strip("'"),
        secret.replace("'", "''"),
    )
    encoded = (quote(raw), quote(raw, safe=""), quote_plus(raw), raw.hex(), raw.hex().upper())
    return {secret, *(form for form in (*escaped, *encoded, *_base64_cores(raw)) if len(form) >= shortest)}
