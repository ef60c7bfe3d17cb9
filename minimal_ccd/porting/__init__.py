"""For those who port the method: a trace of every tensor, the comparison of two, and a figure."""
