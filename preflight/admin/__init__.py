"""For admins: snapshots of nodes, their comparison, and checks of a whole fleet."""
