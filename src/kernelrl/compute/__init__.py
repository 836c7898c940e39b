"""The engine: fused kernel sums, neighbour search and Bellman sweeps."""
