"""Keep a system within its constraints, whatever controller drives it."""
