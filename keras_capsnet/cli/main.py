"""Command dispatch, signal handling, error reporting and suppression of TensorFlow's logs."""

import importlib
import io
import logging
import os
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from keras_capsnet.cli import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.support.startup import suppress_stderr


def _print_message(message: Any) -> None:
    print(f"keras-capsnet: {' '.join(str(message).split())}", file=sys.stderr)


def _raise_interrupt(signal_number: int, frame: Any) -> NoReturn:
    raise KeyboardInterrupt(signal_number)


def _dispatch_command(options: Namespace) -> None:
    with suppress_stderr():
        import tensorflow as tf

        command = importlib.import_module(f"{__package__}.{options.command}")
        tf.config.list_physical_devices()  # TensorFlow logs its warnings about missing GPUs during this call
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _print_message(f"warning: {message}")
        try:
            command.run_command(options)
        except (tf.errors.ResourceExhaustedError, tf.errors.UnavailableError, tf.errors.PermissionDeniedError) as error:
            raise OSError(error.message.strip()[:500]) from error  # a full disk or a lost worker


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` and return its exit status: 0, 2 for a user error, or 128 plus a signal number."""
    options = arguments.build_parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # otherwise TensorFlow reserves all GPU memory
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if isinstance(sys.stdout, io.TextIOWrapper):  # when redirected on Windows, it cannot encode every class name
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    previous_handler = signal.signal(signal.SIGTERM, _raise_interrupt)
    try:
        _dispatch_command(options)
    except KeyboardInterrupt as interrupt:
        is_resumable = options.command in ("train", "tune", "compare")
        _print_message("Interrupted. Repeat the command to resume." if is_resumable else "Interrupted.")
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    except BrokenPipeError:  # for example with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        _print_message(f"{error.filename}: {error.strerror}." if getattr(error, "filename", None) else error)  # type: ignore[union-attr]
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0
