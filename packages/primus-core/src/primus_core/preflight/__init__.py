"""Checking machines before a job spends time on them."""
