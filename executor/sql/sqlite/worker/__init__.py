"""What runs in the worker: the standard library alone, on Python 3.8 or newer."""
