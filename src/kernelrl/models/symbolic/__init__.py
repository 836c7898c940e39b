"""Equations of motion: read and checked, differentiated, and compiled to machine code."""
