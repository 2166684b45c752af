"""The calendar of beds by time, and reserving on it."""

from bedkeeper_web.rendering import Page
from bedkeeper_web.sections.calendar import reserving, view

PAGES: dict[str, Page] = {"/calendar": view.calendar, "/reserve": reserving.slot}
ACTIONS = (reserving.RESERVE, reserving.CANCEL)
