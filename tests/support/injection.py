"""Injects failures into the steps between a commit's sync and its publication."""

import inspect
import operator
import os
from pathlib import Path

#: Attribute paths from a `Store`, in the order in which a commit calls them.
STEPS = ["journal._segment_store.drop", "_publish", "_apply", "catalogue.publish", "catalogue.remove"]


def inject(root, step, when, switch):
    """Make the method at the attribute path `step` raise while the file `switch` exists.

    `when` is "before" or "after" the method's work. A failure sets the file's size to 1, so that a test in
    another process can tell that it happened.
    """
    path, _, name = step.rpartition(".")
    owner, switch = operator.attrgetter(path)(root) if path else root, Path(switch)
    original = getattr(owner, name)

    def check(moment):
        if moment == when and switch.exists():
            os.truncate(switch, 1)
            raise OSError(f"injected {when} {step}")

    def failing(*arguments):
        check("before")
        result = original(*arguments)
        check("after")
        return result

    async def failing_async(*arguments):
        check("before")
        result = await original(*arguments)
        check("after")
        return result

    setattr(owner, name, failing_async if inspect.iscoroutinefunction(original) else failing)
