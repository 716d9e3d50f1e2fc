"""Running a command as a user does."""

import os
import subprocess

from tests import forking


def command(*arguments):
    """It needs `forking.environment()`."""
    return [*forking.PYTHON, "-m", "launch", *map(str, arguments)]


def launch(*arguments):
    variables = {**os.environ, **forking.environment()}
    return subprocess.run(
        command(*arguments), env=variables, capture_output=True, text=True, timeout=300
    )


def assert_one_line(done, says):
    assert done.returncode != 0
    [line] = (done.stdout + done.stderr).splitlines()
    assert line.startswith("error: ") and says in line
