"""Git's files, read as plain data. The host's git would run what the workspace configures."""
