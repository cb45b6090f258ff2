"""What a backend gets on each rank."""
