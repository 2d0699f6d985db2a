"""Readers of the command line and its files. Nothing else knows a launcher's or a framework's flags."""
