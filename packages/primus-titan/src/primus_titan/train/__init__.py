"""Driving and observing TorchTitan's `Trainer`."""
