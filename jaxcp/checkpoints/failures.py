"""The errors of Orbax and TensorStore, in one sentence for users."""

import errno
import os

from jaxcp.errors import UserError, one_line, without_locations

# These say nothing about the file itself.
PASSING = [os.strerror(code) for code in (errno.EACCES, errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOMEM)]
_OF_DISKS = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOENT)]


def cause(error: BaseException) -> str:
    """The system's own words if they are in the message, which otherwise loses the locations that TensorStore adds."""
    if isinstance(error, UserError):
        return str(error).rstrip(".")
    while error.__cause__ is not None:
        error = error.__cause__
    known = (words for words in PASSING + _OF_DISKS if words in str(error))
    return next(known, None) or without_locations(one_line(error)).rstrip(".")
