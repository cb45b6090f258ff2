"""An embedding's gradient, added to the rows that were looked up."""
