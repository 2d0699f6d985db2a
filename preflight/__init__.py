"""Judge a multi-GPU job on this machine before it starts."""
