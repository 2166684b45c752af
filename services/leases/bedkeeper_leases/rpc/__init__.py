"""LeaseService, a module for each group of RPCs."""

from bedkeeper_leases.rpc.closing import Closing
from bedkeeper_leases.rpc.holding import Holding
from bedkeeper_leases.rpc.marking import Marking
from bedkeeper_leases.rpc.queueing import Queueing
from bedkeeper_leases.rpc.reading import Reading


class LeaseServicer(Queueing, Holding, Marking, Closing, Reading):
    pass
