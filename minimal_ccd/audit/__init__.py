"""One row under the microscope: its explanation, its trace, and the comparison of two traces."""
