"""SQLite, which runs in a worker of its own."""
