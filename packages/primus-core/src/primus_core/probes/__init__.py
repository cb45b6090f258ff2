"""Timing the devices. The only part of core that imports torch, and only in processes of its own."""
