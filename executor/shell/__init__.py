"""`Sandbox`: shell commands, Python and files, on one workspace."""
