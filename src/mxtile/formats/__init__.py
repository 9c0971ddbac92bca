"""Element types, formats and layouts, as data. Nothing here imports PyTorch."""

from mxtile.formats.presets import FORMATS, Block, Format, get_format

__all__ = ["FORMATS", "Block", "Format", "get_format"]
