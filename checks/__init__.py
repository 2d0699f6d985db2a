"""The built-in checks: the first plugin, with one module or a few for each check id."""
