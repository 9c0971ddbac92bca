"""Tile schedules."""
