"""Frozen types, errors, and the protocols that the layers above implement."""
