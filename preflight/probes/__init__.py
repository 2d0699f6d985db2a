"""Probes read the world and judge nothing. The engine finds every module here."""
