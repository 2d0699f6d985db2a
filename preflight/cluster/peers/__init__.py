"""--peers: the nodes of one launch meet, try their connections, and vote."""
