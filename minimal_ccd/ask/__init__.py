"""A text becomes an explanation: `decide` and `generate`, with their checks and their views."""
