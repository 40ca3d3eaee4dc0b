"""Reads users' files as they are really saved."""
