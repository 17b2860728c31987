"""The commands that join the other parts: tracking whole recordings, and the demo."""
