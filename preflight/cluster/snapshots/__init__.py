"""A node's facts in a file: storing them, judging a job against them, and comparing them."""
