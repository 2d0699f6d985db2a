"""fleet: checks many nodes at once, from one of them."""
