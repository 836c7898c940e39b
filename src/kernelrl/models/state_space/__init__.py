"""State-space models with a kernel nonlinearity, identified from records."""
