"""Ways to start a guest. Each turns a sandbox spec into a running instance."""
