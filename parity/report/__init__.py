"""Views of a stored run. One `Summary` feeds the terminal, Markdown, JUnit and HTML."""

from parity.report.views import write_views

__all__ = ["write_views"]
