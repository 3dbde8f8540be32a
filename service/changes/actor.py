"""The actor is whoever the running code works for. A request, a job and a command each name theirs once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Actor:
    name: str | None = None
    """This is a token's name. It is None for a job that is older than such records."""
    token_id: str | None = None
    job: str | None = None
    """This job does the work on the actor's behalf."""


OPERATOR = Actor("operator")
"""The commands that work on the database itself act under this name."""

_actor: ContextVar[Actor | None] = ContextVar("actor", default=None)


@contextmanager
def acting(actor: Actor) -> Iterator[None]:
    """Attribute every change that is made within the block to `actor`."""
    token = _actor.set(actor)
    try:
        yield
    finally:
        _actor.reset(token)


def current_actor() -> Actor:
    return _actor.get() or Actor()
