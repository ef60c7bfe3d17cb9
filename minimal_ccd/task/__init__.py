"""What is asked of the model: a task, the rows of its table, and the prompts made of the two."""
