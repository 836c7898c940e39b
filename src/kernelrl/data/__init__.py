"""Transitions, and the ways to get them: from logs and from simulators."""
