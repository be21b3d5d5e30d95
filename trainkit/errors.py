"""The one exception for a user's mistakes. A traceback is a bug."""


class UserError(Exception):
    """A mistake that the user can mend. Commands print it as one message."""


class Damaged(UserError):
    """A checkpoint's files cannot be read."""


class WorkerLost(UserError):
    """Another worker does not answer. TensorFlow's server cannot shut down after that."""
