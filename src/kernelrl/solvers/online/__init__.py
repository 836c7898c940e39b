"""Exploration and policy selection in a simulator."""
