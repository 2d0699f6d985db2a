"""The meeting of a job's nodes, and the live rehearsal."""
