"""The learner behind `train` and `fit`: a kernel model of the task, and policy iteration on it."""
