"""Constants that several packages share."""

IGNORE_INDEX = 255  # Mask value that losses and metrics exclude.
DEFAULT_SCORE_THRESHOLD = 0.3  # For a checkpoint that stores no threshold.
