"""From a job's logs to the cause of its crash: `sources` reads, `scan` picks lines, `weigh` ranks them."""

from preflight.explain.explanation import Explanation, explain, explain_text
from preflight.explain.scan import Log

__all__ = ["Explanation", "Log", "explain", "explain_text"]
