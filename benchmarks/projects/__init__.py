"""Real projects, built in a terminal and in a sandbox."""
