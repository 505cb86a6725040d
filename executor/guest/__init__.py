"""PID 1 of the sandbox. Standard library only, Python 3.8 and newer, sent as source at start."""
