"""Tile schedules: the order of a product's tiles, how the last ones are cut, and which worker takes each."""

from mxtile.schedule.options import Device, Schedule
from mxtile.schedule.plans import Item, Plan, plan

__all__ = ["Device", "Item", "Plan", "Schedule", "plan"]
