"""A pytest plugin. The tests look for processes in a /proc that the executor does not know of."""

import psutil

psutil.PROCFS_PATH = "/proc/for-tests"
