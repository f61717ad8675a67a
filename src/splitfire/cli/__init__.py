"""The `splitfire` commands and their flags."""
