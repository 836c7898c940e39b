"""Off-line reinforcement learning: behaviour cloning, off-policy evaluation, safe improvement."""
