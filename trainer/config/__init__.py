"""Composes YAML groups and overrides into checked settings."""
