"""What every service's process has, whatever it serves: its credentials, its main loop and its heartbeat."""
