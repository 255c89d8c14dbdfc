"""Search policies: samplers of points in the unit cube, and the stop rule."""

AGENTS = ("pretrained", "paper", "random", "grid")
DEFAULT_AGENT = "pretrained"
