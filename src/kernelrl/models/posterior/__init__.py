"""A small Gaussian process of the dynamics, whose error bars a safety filter can rest on."""
