"""The run report: one HTML file for the data's owner, which holds private values and makes no request."""

from dpclip.report.page import write_report
from dpclip.report.queries import Evaluation

__all__ = ["Evaluation", "write_report"]
