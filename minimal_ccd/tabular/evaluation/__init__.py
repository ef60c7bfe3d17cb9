"""From a plan to a result: split the rows, fit, predict, measure, and store."""
