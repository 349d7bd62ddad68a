"""Values that vision reports to control. Field logs store them, so they never change."""

from typing import Literal

Motion = Literal["forward", "backward", "sideways", "still", "unclear"]
FROZEN = "the picture is frozen"
STATIC = "static"  # the view fault of a band that mostly does not move with the scene
