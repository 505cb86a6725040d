"""Reading git's files. The host's git is never run on a workspace: it would run what the workspace configures."""
