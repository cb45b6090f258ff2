"""The AdamW update in one pass over memory."""
