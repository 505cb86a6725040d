"""What the text of a definition shows."""

from executor.model.sql import Statement
from executor.sql.engine import CatalogueFindings


def foresee(statement: Statement) -> CatalogueFindings:
    return CatalogueFindings(gap=f"undo does not cover {statement.command}")
