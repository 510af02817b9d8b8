"""Helpers that run Python code and the CLI in subprocesses."""

import os
import signal
import socket
import subprocess
import sys

CLI_COMMAND = [sys.executable, "-m", "keras_capsnet"]


def run_python(code, *arguments, **environment):
    """Run `code` in a new interpreter, assert that it succeeds, and return its stdout."""
    completed = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )
    assert completed.returncode == 0, completed.stderr[-3000:]
    return completed.stdout


def start_process(*arguments, program=CLI_COMMAND, **environment):
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a subprocess would inherit an ignored SIGINT
    return subprocess.Popen([*program, *map(str, arguments)], env=os.environ | environment, **pipe_options)


def wait_for_exit(*processes, status=0):
    """Wait for the processes, assert that each exits with `status`, and return each one's (stdout, stderr)."""
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs


def wait_for_line(process, text):
    assert any(text in line for line in process.stderr), f"the process exited without writing to stderr: {text!r}"


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
