"""What runs did, as a page or a table."""
