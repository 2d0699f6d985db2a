"""A model's shapes and sizes, from config.json and file headers, never from the weights."""
