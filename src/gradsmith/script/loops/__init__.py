"""Loop functions in the script."""
