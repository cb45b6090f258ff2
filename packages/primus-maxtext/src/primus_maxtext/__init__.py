"""Primus on MaxText. It offers a command and an entry point, and no Python names."""

import os

# MaxText reads this while it is imported, and then stands in stubs for its Google Cloud clients.
os.environ["DECOUPLE_GCLOUD"] = "TRUE"
