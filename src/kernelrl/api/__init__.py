"""The entry points that choose settings from the data and run the loop."""
