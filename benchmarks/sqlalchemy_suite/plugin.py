"""What the suite is told inside pytest. It is the same for the usual drivers as for the executor."""

from typing import Any

import sqlalchemy.dialects.mysql.provision
import sqlalchemy.dialects.postgresql.provision
import sqlalchemy.dialects.sqlite.provision  # noqa: F401
from sqlalchemy import event
from sqlalchemy.engine import Engine
from sqlalchemy.testing import exclusions, provision
from sqlalchemy.testing.requirements import SuiteRequirements

from executor import ApprovalRequest

# The suite leaves these out unless a dialect claims them. Where an engine lacks one, the usual driver fails it too.
_CLAIMED = """
    array_type autocommit check_constraint_reflection ctes ctes_with_update_delete datetime_interval
    datetime_timezone isolation_level json_type savepoints table_value_constructor time_timezone tuple_in
    uuid_data_type views window_functions
""".split()  # noqa: SIM905
_ONLY_POSTGRES = ("array_type", "datetime_timezone", "time_timezone")


class Requirements(SuiteRequirements):
    @property
    def schemas(self) -> Any:
        """On SQLite a second schema takes ATTACH, and the executor keeps to one file."""
        return exclusions.skip_if("sqlite")

    @property
    def temp_table_reflection(self) -> Any:
        """On MySQL a temporary table is denied inside a transaction, which would fail a whole class's setup."""
        return exclusions.skip_if("mysql")


for _name in _CLAIMED:
    _rule = (
        (lambda self: exclusions.only_on("postgresql"))
        if _name in _ONLY_POSTGRES
        else lambda self: exclusions.open()
    )
    setattr(Requirements, _name, property(_rule))

for _backend in ("sqlite", "postgresql", "mysql"):
    # The suite's own would rename the database, attach a second file, or install extensions.
    provision.generate_driver_url.for_db(_backend)(lambda url, driver, query: url)
    provision.post_configure_engine.for_db(_backend)(lambda url, engine, follower: None)


def _approve(request: ApprovalRequest) -> bool:
    with open("questions", "a") as questions:
        print(" ".join(request.reason.split()), file=questions)
    return True


@event.listens_for(Engine, "do_connect")
def _add_approver(dialect: Any, record: Any, arguments: Any, options: dict[str, Any]) -> None:
    if dialect.driver == "executor":
        options["approver"] = _approve
