"""A policy and its parts: what `train`, `fit` and the smoothing estimators return."""
