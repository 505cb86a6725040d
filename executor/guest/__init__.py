"""PID 1 of the sandbox. Standard library only, Python 3.8 and newer, sent as source at start.

Its imports are part of every start, so it uses `_socket` and `_signal`, whose wrappers only add enums.
"""
