"""A study as one HTML page."""

from jaxhpo.report.page import write_report

__all__ = ["write_report"]
