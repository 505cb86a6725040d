"""Plumbing that several layers need: paths, atomic writes and locks."""
