"""What the driver is told of a URL."""

import os
from typing import Any
from urllib.parse import urlsplit

from executor.model.errors import InputError
from executor.sql.address import Address
from executor.sql.mysql.values import CONVERSIONS
from executor.sql.server import CONNECT_SECONDS

_TEXT_OPTIONS = ("unix_socket", "ssl_ca", "ssl_cert", "ssl_key")
_FLAG_OPTIONS = ("ssl_verify_cert", "ssl_verify_identity", "ssl_disabled")


def connection_options(address: Address) -> dict[str, Any]:
    if unknown := address.options.keys() - {*_TEXT_OPTIONS, *_FLAG_OPTIONS, "charset"}:
        known = ", ".join(_TEXT_OPTIONS + _FLAG_OPTIONS)
        raise InputError(f"the URL has the option {min(unknown)}. MySQL's are {known}.")
    if not address.database:
        raise InputError("a MySQL URL must end in the database's name.")
    server = urlsplit(f"//{address.hosts}")
    try:
        port = server.port or 3306
    except ValueError:
        raise InputError("the URL's port is not a number.") from None
    options = address.options
    return {
        **{name: options[name] for name in _TEXT_OPTIONS if name in options},
        **{name: options[name].lower() in ("1", "true", "yes") for name in _FLAG_OPTIONS if name in options},
        "host": server.hostname or "localhost",
        "port": port,
        "user": address.user or None,
        "password": (address.secrets.get("password") or os.environ.get("MYSQL_PWD", "")).encode(),
        "database": address.database,
        "charset": "utf8mb4",
        "connect_timeout": CONNECT_SECONDS,
        "autocommit": True,
        "conv": CONVERSIONS,
    }
