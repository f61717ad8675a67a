"""Guesses the next tokens of streams, so that one step can confirm several."""
