"""Tool calls: how each family writes them, and how to show, read and constrain them."""
