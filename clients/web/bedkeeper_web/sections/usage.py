"""The usage."""

from bedkeeper_web.forms import Action
from bedkeeper_web.rendering import Page

PAGES: dict[str, Page] = {}
ACTIONS: tuple[Action, ...] = ()
