"""Results in; sentences, tables and figures out. Needs no model."""
