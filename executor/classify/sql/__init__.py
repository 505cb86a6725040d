"""What SQL may do, told from its text."""

from executor.classify.sql.client import classify_client_input
from executor.classify.sql.script import analyze_sql, classify_sql

__all__ = ["analyze_sql", "classify_client_input", "classify_sql"]
