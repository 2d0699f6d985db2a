"""What the calls and attributes of libraries do, as far as the script's later lines depend on it."""
