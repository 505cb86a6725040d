"""Signed, hash-chained records of every action, and the tools that read them."""
