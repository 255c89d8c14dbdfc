"""The examples of docs/deployment.md run on the tutorial's model."""

import json
import re
import runpy
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pandas as pd
import pytest

from jaxhpo import load_model

pytestmark = pytest.mark.extended

DOCS = Path(__file__).parent.parent / "docs"


def find_code_blocks(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())


def post_rows(port, rows):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/predict",
        json.dumps(rows).encode(),
        {"Content-Type": "application/json"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=60) as response:
        return json.load(response)


def test_predictor_and_service_agree_with_the_saved_model(jaxhpo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(find_code_blocks("tutorial.md", "python")[0], {})
    options = "--max-trials", 1, "--cv", "holdout", "--agent", "random", "--out", "churn"
    assert jaxhpo("run", "customers.csv", "--target", "churned", *options).exit_code == 0
    assert jaxhpo("export", "churn", "--out", "model.onnx").exit_code == 0
    sources = find_code_blocks("deployment.md", "py")
    for name, source in zip(("predictor.py", "service.py"), sources, strict=True):
        Path(name).write_text(source)
    rows = json.loads(find_code_blocks("deployment.md", "sh")[1].split("'")[1])
    with pytest.warns(UserWarning, match="missing"):
        probabilities = load_model("churn").predict_proba(pd.DataFrame(rows))
    answer = runpy.run_path("predictor.py")["predict_rows"](rows)
    assert answer["probabilities"] == [pytest.approx(probabilities[0], abs=1e-5)]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = sys.executable, "-m", "uvicorn", "service:app", "--fd", str(listener.fileno())
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as service:
            try:
                port = listener.getsockname()[1]
                assert post_rows(port, rows) == answer
                for invalid_rows in ([], [{}], [rows[0] | {"hours": "many"}]):
                    with pytest.raises(urllib.error.HTTPError, match="422"):
                        post_rows(port, invalid_rows)
            finally:
                service.terminate()
