"""Whether the command was given --verbose. The command line sets it, and the views read it."""

from contextvars import ContextVar

VERBOSE = ContextVar("verbose", default=False)
