"""A PEP 249 driver over `Database`. Each transaction is one action: gated at its commit, and undone as one."""

from executor.dbapi.connecting import connect
from executor.dbapi.connection import Connection
from executor.dbapi.cursor import Cursor
from executor.dbapi.errors import (
    ConnectionLost,
    DatabaseError,
    DataError,
    Denied,
    Error,
    Held,
    IntegrityError,
    InterfaceError,
    InternalError,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    Warning,
)
from executor.dbapi.types import (
    BINARY,
    DATETIME,
    NUMBER,
    ROWID,
    STRING,
    Binary,
    Date,
    DateFromTicks,
    Time,
    TimeFromTicks,
    Timestamp,
    TimestampFromTicks,
)

apilevel = "2.0"
threadsafety = 2
# Every engine takes `?`, and its usual driver's style too.
paramstyle = "qmark"

__all__ = [
    "BINARY", "DATETIME", "NUMBER", "ROWID", "STRING", "Binary", "Connection", "ConnectionLost", "Cursor",
    "DataError", "DatabaseError", "Date", "DateFromTicks", "Denied", "Error", "Held", "IntegrityError",
    "InterfaceError", "InternalError", "NotSupportedError", "OperationalError", "ProgrammingError", "Time",
    "TimeFromTicks", "Timestamp", "TimestampFromTicks", "Warning", "apilevel", "connect", "paramstyle",
    "threadsafety",
]  # fmt: skip
