"""SQLAlchemy's dialects `postgresql+executor`, `mysql+executor` and `sqlite+executor`, which entry points name."""
