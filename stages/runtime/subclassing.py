"""Overriding methods on one object, without touching its class or any other instance."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any


class _Equal(type):
    """This metaclass makes a subclass equal its base, as some pipelines compare scheduler types."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def is_scheduler(component: Any) -> bool:
    return callable(getattr(type(component), "step", None))


def subclass(owner: Any, **overrides: Any) -> None:
    """Give `owner` a subclass of the same name, so that `isinstance` and signatures still hold."""
    cls = type(owner)
    done: frozenset[str] = getattr(cls, "_overridden", frozenset())
    if overrides := {name: value for name, value in overrides.items() if name not in done}:
        extras = {"__module__": cls.__module__, "_overridden": done | overrides.keys()}
        kind = _Equal if is_scheduler(owner) and type(cls) is type else type
        object.__setattr__(owner, "__class__", kind(cls.__name__, (cls,), overrides | extras))


def is_overridden(owner: Any, name: str) -> bool:
    return name in getattr(type(owner), "_overridden", ())


def stock_class(cls: type) -> type:
    """Give the class as it was before any `subclass`."""
    return next(base for base in cls.__mro__ if "_overridden" not in vars(base))


@contextlib.contextmanager
def forwards_replaced(forwards: Mapping[Any, Any]) -> Iterator[None]:
    """Within this, each of these modules has the given `forward`."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, forward in before.items():
            del vars(module)["forward"]
            vars(module).update({"forward": forward} if forward else {})
