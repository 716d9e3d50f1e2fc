"""Running a command as a user does."""

import subprocess
import sys


def command(*arguments):
    return [sys.executable, "-m", "launch", *map(str, arguments)]


def launch(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300)


def assert_one_line(done, says):
    assert done.returncode != 0
    [line] = (done.stdout + done.stderr).splitlines()
    assert line.startswith("error: ") and says in line
