"""`postgresql+executor`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from psycopg.types.json import Json, Jsonb
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from executor.dbapi import NotSupportedError
from executor.integrations.sqlalchemy.common import ExecutorDialect


class PostgresDialect(ExecutorDialect, PGDialect_psycopg):
    supports_statement_cache = True
    minimum_dbapi_version = None  # type: ignore[assignment]

    def __init__(self, **options: Any) -> None:
        # psycopg's dialect would take a driver for psycopg itself. hstore travels as text, which SQLAlchemy reads.
        dbapi = options.pop("dbapi", None)
        super().__init__(**options | {"use_native_hstore": False})
        self.dbapi = dbapi

    @property
    def _psycopg_Json(self) -> Callable[[object], Json]:
        return partial(Json, dumps=self._json_serializer)

    @property
    def _psycopg_Jsonb(self) -> Callable[[object], Jsonb]:
        return partial(Jsonb, dumps=self._json_serializer)

    def on_connect(self) -> Callable[[Any], None]:
        def set_converters(connection: Any) -> None:
            if self._json_deserializer:
                connection.set_json_loads(self._json_deserializer)
            if self._native_inet_types is False:
                connection.set_converter("inet", str)
                connection.set_converter("cidr", str)

        return set_converters

    def set_deferrable(self, connection: Any, value: bool | None) -> None:
        if value:
            raise NotSupportedError("a transaction cannot be made DEFERRABLE through the executor.")

    def get_deferrable(self, connection: Any) -> bool:
        return False
