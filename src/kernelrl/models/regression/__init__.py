"""A model of a task that is learnt from samples, by kernel regression."""
