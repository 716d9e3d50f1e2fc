"""This package decides where and when work runs.

Nothing here does I/O or reads a clock: the caller passes the time in. The engine calls all of it
from its one event loop, so only the policies, which are public, have a lock.
"""

from dispatch.dispatcher import PoolDispatcher
from dispatch.messages import Stage
from dispatch.policies import (
    DispatchPolicy,
    LeastWork,
    MaxFreeSlotsFirst,
    RoundRobin,
    create_dispatch_policy,
)

__all__ = [
    "DispatchPolicy",
    "LeastWork",
    "MaxFreeSlotsFirst",
    "PoolDispatcher",
    "RoundRobin",
    "Stage",
    "create_dispatch_policy",
]
