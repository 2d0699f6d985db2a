"""The smoke run: the real job, for two steps, on a miniature of its model, in a sandbox."""
