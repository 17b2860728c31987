"""Boxes, crops, video files, generated footage and safe file writing."""
