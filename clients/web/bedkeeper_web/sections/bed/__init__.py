"""One bed: who has it, what holds it, the ways onto its devices, and its history."""

from bedkeeper_web.rendering import Page
from bedkeeper_web.sections.bed import lease_actions, maintenance_actions, pages, power

PAGES: dict[str, Page] = {"/bed": pages.bed, "/history": pages.history, "/power-state": power.state}
ACTIONS = (*lease_actions.ACTIONS, *maintenance_actions.ACTIONS, *power.ACTIONS)
