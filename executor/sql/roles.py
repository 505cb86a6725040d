"""The SQL that makes least-privileged roles. It is only printed, for the database's owner to read and run."""

import re
import secrets

from executor.model.errors import InputError
from executor.sql.address import Address

_POSTGRES = """\
-- Run this as a superuser, connected to {database}.
CREATE ROLE {reader} LOGIN PASSWORD '{reader_password}';
CREATE ROLE {writer} LOGIN PASSWORD '{writer_password}';
GRANT CONNECT ON DATABASE {database} TO {reader}, {writer};
GRANT USAGE ON SCHEMA {schema} TO {reader}, {writer};

GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {reader};

-- Undo stages rows in temporary tables.
GRANT TEMPORARY ON DATABASE {database} TO {writer};
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {writer};
GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO {writer};

-- For tables made later by the role that runs this. Add FOR ROLE to cover another owner's.
ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT SELECT ON TABLES TO {reader};
ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO {writer};
ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT USAGE ON SEQUENCES TO {writer};
"""
_MYSQL = """\
-- Run this as an administrator. Replace '%' with the host that the agent connects from.
CREATE USER {reader}@'%' IDENTIFIED BY '{reader_password}';
CREATE USER {writer}@'%' IDENTIFIED BY '{writer_password}';

-- What a view does is judged from its definition.
GRANT SELECT, SHOW VIEW ON {database}.* TO {reader}@'%';

-- TRIGGER lets it read the triggers, without which a write has no preview.
GRANT SELECT, SHOW VIEW, INSERT, UPDATE, DELETE, TRIGGER ON {database}.* TO {writer}@'%';
"""


def setup_script(address: Address, schema: str, prefix: str) -> str:
    """Each role gets a new random password."""
    if address.dialect == "sqlite":
        raise InputError("SQLite has no roles, and needs no setup: its statements run in a sandbox.")
    if not address.database:
        raise InputError("the URL must end in the database's name.")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,23}", prefix):
        raise InputError("the roles' prefix must be at most 24 lower-case letters, digits and underscores.")
    if not (address.database + schema).isprintable():
        raise InputError("the names of the database and the schema must not hold control characters.")
    if address.dialect == "postgres":
        template, mark, database = _POSTGRES, '"', address.database
    else:
        # In a grant, these two would be wildcards.
        template, mark, database = _MYSQL, "`", re.sub(r"[_%\\]", r"\\\g<0>", address.database)
    names = {"database": database, "schema": schema}
    return template.format(
        **{key: mark + name.replace(mark, mark * 2) + mark for key, name in names.items()},
        reader=f"{prefix}_reader",
        writer=f"{prefix}_writer",
        reader_password=secrets.token_hex(16),
        writer_password=secrets.token_hex(16),
    )
