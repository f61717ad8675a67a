"""How a model is sharded, how much memory each rank takes, and where the ranks go."""
