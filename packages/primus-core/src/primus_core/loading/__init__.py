"""From files, presets and a command line to a checked experiment."""
