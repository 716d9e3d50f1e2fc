"""Starting greenlets where the C stack above them never changes.

Every error in torch's C++ code walks the whole stack for a backtrace. A greenlet's own part ends
where it was first switched to, and above that lies whatever its parent is doing by now. If that has
changed, the walk follows a stale address and kills the process. So all greenlets are started from
one place, by a root that does nothing else, and the code that drives them runs in a greenlet too.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")

_root: ContextVar[greenlet | None] = ContextVar("root", default=None)


def under_root(drive: Callable[[], T]) -> T:
    """Call `drive` in a greenlet under the root, where it is safe to use `launch`."""
    if _root.get() is not None:
        return drive()
    root = getcurrent()

    def main() -> T:
        _root.set(root)
        return drive()

    driver = greenlet(main)
    given: Any = driver
    while not driver.dead:
        given = given.switch()
    result: T = given
    return result


def launch(new: greenlet) -> None:
    """Switch to a greenlet for the first time."""
    if (root := _root.get()) is None:
        new.switch()
    else:
        root.switch(new)
