"""Grey-box identification: a system's own equations, fitted to a log and corrected."""
