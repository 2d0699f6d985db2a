"""Ends processes and removes files that earlier runs left behind. Unlike a probe, this changes the machine."""
