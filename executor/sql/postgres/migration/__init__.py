"""Undo of statements that define things. The inverse comes from the catalogue, and not from the text."""

from executor.sql.postgres.migration.capture import MigrationCapture, SchemaStep
from executor.sql.postgres.migration.statements import foresee
from executor.sql.postgres.migration.undo import lock_step, undo_step
from executor.sql.postgres.migration.version_1 import from_version_1

__all__ = ["MigrationCapture", "SchemaStep", "foresee", "from_version_1", "lock_step", "undo_step"]
