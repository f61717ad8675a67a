"""The decoder, its kinds of layer, and the families that are built from them."""
