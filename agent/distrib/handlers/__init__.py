"""The handler table, and what a package needs to add a kind of handler."""

from distrib.handlers.action import Action
from distrib.handlers.handler import Handler, Invocation
from distrib.handlers.host import Host
from distrib.handlers.job import Context, Job
from distrib.handlers.outcome import Outcome
from distrib.handlers.table import HandlerTable

__all__ = ["Action", "Context", "Handler", "HandlerTable", "Host", "Invocation", "Job", "Outcome"]
