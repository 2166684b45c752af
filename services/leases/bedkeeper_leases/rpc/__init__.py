"""LeaseService, a module for each group of RPCs."""

from bedkeeper_leases.rpc.granting import Granting
from bedkeeper_leases.rpc.holding import Holding
from bedkeeper_leases.rpc.reading import Reading


class LeaseServicer(Granting, Holding, Reading):
    pass
