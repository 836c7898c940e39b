"""Models of a task, and the interface through which solvers use them."""
