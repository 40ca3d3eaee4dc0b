"""A run's life: from a request, through a claimed folder and the loop, to a report."""
