"""Where records go: a `Sink` gets them in the loop, and a `Logger` in a process of its own."""
