"""`Database`: SQL that is gated on its true counts, and kept for undo."""
