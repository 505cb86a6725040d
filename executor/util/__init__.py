"""Plumbing that several layers need: paths, atomic writes, locks and forks."""
