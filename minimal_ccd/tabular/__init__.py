"""Tables in, audits out: the application around the reference. api.py is its door."""
