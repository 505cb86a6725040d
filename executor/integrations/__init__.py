"""Adapters from other tools' contracts to the public surface."""
