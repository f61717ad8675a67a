"""A worker as several processes. Rank 0 serves and schedules; every rank runs its shard of each step."""
