"""The exception that separates invalid user input from a defect in this package."""

import contextlib
from collections.abc import Iterator


class UserError(ValueError):
    """An argument, option or input file is invalid.

    The message says what was received and what would work. The commands print it and exit with status 2.
    """


@contextlib.contextmanager
def raise_as_user_error(message: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert the errors of a library call that parses user input. The library's message follows `message`."""
    try:
        yield
    except UserError:
        raise
    except error_types as error:
        raise UserError(f"{message}: {format_cause(error)}") from error


def format_cause(error: BaseException) -> str:
    """Return the first line of the error's message, or the name of its type if the message is empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
