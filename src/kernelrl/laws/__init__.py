"""Learnt feedback laws and their parts: action sets, kernel smoothers, rules and evidence."""
