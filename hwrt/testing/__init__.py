"""Checks of devices against the references of the bricks."""
