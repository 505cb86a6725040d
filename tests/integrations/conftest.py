# These need the `frameworks` extra, which scripts/test installs in a venv of its own. Name the folder to run them.
collect_ignore = ["frameworks"]
