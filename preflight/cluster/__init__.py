"""Other nodes, and the live rehearsal."""
