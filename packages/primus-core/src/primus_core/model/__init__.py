"""What every engine must agree on about a model: its shape, tensor names and first weights."""
