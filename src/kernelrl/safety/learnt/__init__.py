"""The safety filter on a learnt model; docs/safe-learning.md says what it assumes."""
