"""A worker's client of the KV stores."""
