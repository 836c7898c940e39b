"""Model predictive control with an observer, for systems that a table of laws cannot serve."""
