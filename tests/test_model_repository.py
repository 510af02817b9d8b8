"""The TF Serving configuration and the REST client in `saved_models/`."""

import base64
import http.server
import json
import sys
import threading
from pathlib import Path

import processes
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

MODEL_REPOSITORY = Path(__file__).parent.parent / "saved_models"


class MockPredictHandler(http.server.BaseHTTPRequestHandler):
    """Returns one multi-label prediction per file, or status 400 for over 128 files or the content `invalid`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        files = [base64.b64decode(instance["b64"]) for instance in request["instances"]]
        prediction = {"scores": [0.9, 0.1, 0.6], "present": [True, False, True], "labels": ["a", "", "c"]}
        is_rejected = len(files) > 128 or b"invalid" in files
        response = {"error": "Unknown image"} if is_rejected else {"predictions": [prediction] * len(files)}
        self.send_response(400 if is_rejected else 200)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())


def test_models_config_parses_and_names_existing_models():
    config_text = (MODEL_REPOSITORY / "models.config").read_text()
    models = text_format.Parse(config_text, model_server_config_pb2.ModelServerConfig()).model_config_list.config
    assert all((MODEL_REPOSITORY / Path(model.base_path).name / "1").is_dir() for model in models)


def test_client_batches_requests_and_prints_multi_label_predictions_and_server_errors(tmp_path):
    (valid_path := tmp_path / "valid").write_text("valid")
    (invalid_path := tmp_path / "invalid").write_text("invalid")
    with http.server.HTTPServer(("127.0.0.1", 0), MockPredictHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = [sys.executable, MODEL_REPOSITORY / "client.py", f"http://127.0.0.1:{server.server_port}/m"]
        [(stdout, _)] = processes.wait_for_exit(
            processes.start_process(*[valid_path] * 200, program=client, no_proxy="*")
        )
        [(_, stderr)] = processes.wait_for_exit(
            processes.start_process(invalid_path, program=client, no_proxy="*"), status=1
        )
        server.shutdown()
    assert stdout.splitlines() == [f"{valid_path}\ta;c\t0.900;0.600"] * 200
    assert "Unknown image" in stderr and "Traceback" not in stderr
