"""Frozen records of what was read. They do no I/O, so a check is tested without hardware."""
