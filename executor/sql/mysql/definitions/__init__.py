"""Statements that commit by themselves, and their undo."""
