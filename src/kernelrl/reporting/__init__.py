"""Plots of a policy or a controller, and the page that puts them under a verdict."""
