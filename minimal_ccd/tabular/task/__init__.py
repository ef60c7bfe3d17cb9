"""What to ask of a table: the task file, the groups and labels, and each row as text."""
