"""How classifier.py reads what scikit-learn hands it: X, y and sample_weight."""
