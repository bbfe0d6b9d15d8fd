"""Named points in a backbone's forward pass, at which heat maps read values and gradients.

With no listener, `tap` returns its value and leaves nothing in the compiled program. The names are:

    images        the backbone's input
    prompt        the prompt, as it is appended to the tokens
    block         the number of the block that is about to run
    normed        a block's tokens after its first norm
    attention     the softmax's weights, (batch, heads, queries, keys)
    output        the tokens that leave the last block
    feature_map   a convolutional network's last map, (batch, height, width, channels)
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")
# Takes a tap's name and value, and returns the value with which the pass continues.
Listener = Callable[[str, Any], Any]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def tap(name: str, value: Value) -> Value:
    listener = _listener.get()
    return value if listener is None else listener(name, value)


def has_listener() -> bool:
    return _listener.get() is not None


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Sends `listener` the taps of whatever is traced inside this block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
