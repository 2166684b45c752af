"""Everything that touches a device for a holder runs inside `DeviceGuard.use`."""

from bedkeeper_agent.guard.device_guard import DeviceGuard, running_guard
from bedkeeper_agent.guard.device_use import DeviceUse

__all__ = ["DeviceGuard", "DeviceUse", "running_guard"]
