"""Near-optimal feedback for a known system: the parts from which `solve` builds a Controller."""
