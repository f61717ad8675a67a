"""The losslessly packed checkpoint format."""
