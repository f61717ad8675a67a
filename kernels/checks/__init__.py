"""Each operation on small inputs, to tell whether a back end is right on this machine."""
