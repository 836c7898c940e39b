"""Kernel smoothing turns samples into a small finite MDP: KBRL, KBSF and incremental KBSF."""
