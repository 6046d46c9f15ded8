"""Errors that a model keeps for its callers."""

from hwrt import HwrtError


def without_frames(error: Exception) -> Exception:
    """Return a copy of one of hwrt's errors, to store or to raise again, with no traceback and no cause.

    A traceback keeps the locals of its frames alive: the prompts of a whole batch, and the model. Any other
    error is a bug, and is returned as it is for the sake of that traceback.
    """
    if not isinstance(error, HwrtError):
        return error
    copy = type(error).__new__(type(error))
    copy.args = error.args
    vars(copy).update(vars(error))
    return copy
