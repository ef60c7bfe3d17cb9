"""The scikit-learn estimator, and how it reads X, y and sample_weight."""
