"""Keeps one user's work from standing in front of everybody else's."""

import asyncio
from weakref import WeakValueDictionary


class PerUser:
    """`async with per_user(name)` lets so many tasks of one user in at a time. That user's others wait their turn."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def __call__(self, user: str) -> asyncio.Semaphore:
        return self._semaphores.get(user) or self._semaphores.setdefault(user, asyncio.Semaphore(self._at_once))
