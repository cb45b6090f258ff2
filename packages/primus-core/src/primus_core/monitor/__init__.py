"""Following a run's events: the console and the experiment trackers."""
