from contextlib import ExitStack, closing

import pytest

from tests.runtimes.oci import policy_text
from tests.terminal.window import Window


@pytest.fixture
def open_window(project, runtime, outside, policy_file):
    """Starts `executor shell` on a pty. `settings` is the text of a policy file."""
    (outside / "home").mkdir()
    with ExitStack() as stack:

        def open_(*words, policy="default", settings=None, variables=None, prompt=None):
            if settings is None and policy == "default":
                settings = policy_text()
            policy = policy if settings is None else policy_file(settings)
            options = ["--runtime", runtime, "--policy", str(policy)]
            window = Window(project, outside / "home", [*options, "--", *words], variables or {})
            stack.enter_context(closing(window))
            if not words if prompt is None else prompt:
                window.await_prompt()
            return window

        yield open_


@pytest.fixture
def window(open_window):
    return open_window()
