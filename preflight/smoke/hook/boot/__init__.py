"""The folder that a smoke run puts on PYTHONPATH."""
