"""What core asks of a backend, and finding the installed ones."""
