"""LeaseService, a module for each group of RPCs."""

from bedkeeper_leases.rpc.fitness import Fitness
from bedkeeper_leases.rpc.granting import Granting
from bedkeeper_leases.rpc.holding import Holding
from bedkeeper_leases.rpc.pins_and_freezes import PinsAndFreezes
from bedkeeper_leases.rpc.policy import Policy
from bedkeeper_leases.rpc.queueing import Queueing
from bedkeeper_leases.rpc.reading import Reading
from bedkeeper_leases.rpc.reserving import Reserving
from bedkeeper_leases.rpc.upkeep import Upkeep


class LeaseServicer(Granting, Queueing, Reserving, Holding, PinsAndFreezes, Fitness, Policy, Reading, Upkeep):
    pass
