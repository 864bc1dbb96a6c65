"""Energy accounting: the machine's meters, and the one ledger that shares them among jobs."""

from joulewire_service.energy.ledger import Ledger, Ticket
from joulewire_service.energy.probe import open_ledger

__all__ = ["Ledger", "Ticket", "open_ledger"]
