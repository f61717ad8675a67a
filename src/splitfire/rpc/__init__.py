"""Servers, channels and byte transports."""
