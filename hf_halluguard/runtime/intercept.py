"""Stand in front of an object's method for a while, and leave the object as it was found."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class _Interception:
    wrapper: Callable[..., Any]
    shadowed: Any  # what the object's own __dict__ held
    users: int = 0


_lock = threading.Lock()
_interceptions: dict[tuple[int, str], _Interception] = {}


@contextmanager
def intercept(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Send calls of `owner.name(...)` to `handler(original, ...)`.

    Threads share one wrapper, which stays until the last of them leaves. So a handler keeps its state in a
    thread-local, and without one calls the original.
    """
    key = (id(owner), name)
    with _lock:
        if key not in _interceptions:
            original = getattr(owner, name)

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return handler(original, *args, **kwargs)

            _interceptions[key] = _Interception(wrapper, vars(owner).get(name))
            setattr(owner, name, wrapper)
        interception = _interceptions[key]
        interception.users += 1
    try:
        yield
    finally:
        with _lock:
            interception.users -= 1
            if not interception.users:
                del _interceptions[key]
                _restore(owner, name, interception)


def _restore(owner: Any, name: str, interception: _Interception) -> None:
    if vars(owner).get(name) is not interception.wrapper:  # somebody has wrapped ours since; theirs stays
        return
    if interception.shadowed is None:
        delattr(owner, name)
    else:
        setattr(owner, name, interception.shadowed)
