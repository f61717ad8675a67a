"""Which worker gets a job. There is no I/O and no clock here, so a simulation runs the same code."""
