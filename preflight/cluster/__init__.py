"""Many nodes: their meeting, the live rehearsal, snapshots and fleet, with one comparison of nodes."""
