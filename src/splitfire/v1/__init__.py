"""Messages and stubs generated from `protos/splitfire/v1`."""
