"""Files as people save them in, columns of text in one spelling out. Knows nothing of fairness."""
