"""What users run: a law, with its memory, its file and its C."""
