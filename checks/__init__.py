"""The built-in checks: the first plugin, one module per check id."""
