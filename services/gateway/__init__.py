"""The gateway: two front doors, text in and out, and the routing of jobs to workers."""
