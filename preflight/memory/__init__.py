"""Memory estimates: arithmetic only."""
