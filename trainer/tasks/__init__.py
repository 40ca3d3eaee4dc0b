"""The shipped tasks. Each is imported only when a config names it."""
