"""The run folder, its events, and what is made from them."""
