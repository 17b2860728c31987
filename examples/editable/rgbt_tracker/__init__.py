"""Leads an editable install to the tracker. With examples/ on the path instead, `import demo` would find ours."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "rgbt_tracker")]
