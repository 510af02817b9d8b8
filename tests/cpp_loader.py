"""Run requests through TensorFlow's C++ SavedModel loader, as TF Serving does, without importing TensorFlow.

Usage: python cpp_loader.py DIRECTORY, with a JSON list of {"input", "value", "outputs"} on standard input. The input
and outputs are tensor names, and a value is a nested list of numbers or a list of base64 strings.
"""

import base64
import ctypes
import importlib.util
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

TF_FLOAT, TF_STRING, TF_INT64 = 1, 7, 9
TSTRING_SIZE = 24  # sizeof(TF_TString)

package_directory = Path(importlib.util.find_spec("tensorflow").origin).parent
ctypes.CDLL(package_directory / "libtensorflow_framework.so.2", ctypes.RTLD_GLOBAL)
library = ctypes.CDLL(package_directory / "libtensorflow_cc.so.2", ctypes.RTLD_GLOBAL)


class TensorEndpoint(ctypes.Structure):
    """The C API's `TF_Output`."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


def call_api(name, *arguments, restype=c_void_p):
    function = getattr(library, f"TF_{name}")
    function.restype = restype
    result = function(*arguments)
    return c_void_p(result) if restype is c_void_p else result


def find_endpoint(graph, tensor_name):
    operation, index = tensor_name.split(":")
    return TensorEndpoint(call_api("GraphOperationByName", graph, operation.encode()), int(index))


def create_tensor(value):
    is_string, shape = isinstance(value[0], str), np.shape(value)
    dtype, byte_count = (TF_STRING, TSTRING_SIZE * len(value)) if is_string else (TF_FLOAT, 4 * np.size(value))
    tensor = call_api("AllocateTensor", dtype, (c_int64 * len(shape))(*shape), len(shape), c_size_t(byte_count))
    address = call_api("TensorData", tensor).value
    if is_string:
        for index, content in enumerate(map(base64.b64decode, value)):
            call_api("StringInit", pointer := c_void_p(address + TSTRING_SIZE * index))
            call_api("StringCopy", pointer, content, c_size_t(len(content)))
    else:
        ctypes.memmove(address, np.float32(value).tobytes(), byte_count)
    return tensor


def read_string(pointer):
    size = call_api("StringGetSize", pointer, restype=c_size_t)
    return ctypes.string_at(call_api("StringGetDataPointer", pointer), size).decode()


def read_tensor(tensor):
    rank = call_api("NumDims", tensor, restype=c_int)
    shape = [call_api("Dim", tensor, axis, restype=c_int64) for axis in range(rank)]
    dtype, address = call_api("TensorType", tensor, restype=c_int), call_api("TensorData", tensor).value
    if dtype == TF_STRING:
        return [read_string(c_void_p(address + TSTRING_SIZE * index)) for index in range(shape[0])]
    element_type = {TF_FLOAT: ctypes.c_float, TF_INT64: c_int64}[dtype]
    return np.ctypeslib.as_array(ctypes.cast(address, POINTER(element_type)), shape).tolist()


def run_requests(directory, requests):
    """Yield the list of outputs, or the error message, of each request."""
    status, graph, options = call_api("NewStatus"), call_api("NewGraph"), call_api("NewSessionOptions")
    tags = (c_char_p * 1)(b"serve")
    session = call_api("LoadSessionFromSavedModel", options, None, directory.encode(), tags, 1, graph, None, status)
    assert not call_api("GetCode", status, restype=c_int), call_api("Message", status, restype=c_char_p)
    for request in requests:
        output_count = len(request["outputs"])
        fetches = (TensorEndpoint * output_count)(*(find_endpoint(graph, name) for name in request["outputs"]))
        results = (c_void_p * output_count)()
        feeds = byref(find_endpoint(graph, request["input"])), byref(create_tensor(request["value"])), 1
        call_api("SessionRun", session, None, *feeds, fetches, results, output_count, None, 0, None, status)
        if call_api("GetCode", status, restype=c_int):
            yield call_api("Message", status, restype=c_char_p).decode()
        else:
            yield [read_tensor(c_void_p(result)) for result in results]


if __name__ == "__main__":
    responses = list(run_requests(sys.argv[1], json.load(sys.stdin)))
    assert not {"tensorflow", "keras", "keras_capsnet"} & set(sys.modules)
    print(json.dumps(responses))
