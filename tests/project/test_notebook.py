"""The example notebook, in a real kernel, on a tiny model."""

import os
import signal
from pathlib import Path

import mock_hub
import nbformat
import pytest
import tiny
from nbclient import NotebookClient
from running import ROOT, TIME_LIMIT, metrics, with_our_python


def shown(cell):
    return "".join(output.get("text", "") + "".join(output.get("traceback", "")) for output in cell.outputs)


def of_kind(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", ())]


class Interrupting(NotebookClient):
    """As a user who presses the stop button once the first loss shows."""

    has_interrupted = False

    def process_message(self, message, cell, index):
        if "step 3/" in message["content"].get("text", "") and not self.has_interrupted:
            self.has_interrupted = True
            os.kill(self.km.provisioner.pid, signal.SIGINT)
        return super().process_message(message, cell, index)


@pytest.mark.slow
def test_it_runs_to_its_end_and_an_interrupted_cell_resumes():
    tiny.save(Path("HuggingFaceTB/SmolLM2-135M-Instruct"), tiny.make_model("llama", hidden_size=64))
    notebook, hub = nbformat.read(ROOT / "examples/first_hour.ipynb", 4), mock_hub.Hub()
    choices, _, diagnosis, stopped, comparison, upload = (c for c in notebook.cells if c.cell_type == "code")
    choices.source = choices.source.replace("CPU = False", "CPU = True").replace('AS = ""', 'AS = "keeper"')
    diagnosis.source = diagnosis.source.replace("epochs=4", "epochs=20")
    resumed = nbformat.v4.new_code_cell(stopped.source)
    notebook.cells.insert(notebook.cells.index(stopped) + 1, resumed)
    stopped.metadata.tags = ["raises-exception"]
    env = with_our_python(hub.env | {"HF_TOKEN": "write", "HF_HUB_OFFLINE": "0"})
    try:
        Interrupting(notebook, timeout=TIME_LIMIT).execute(env=env)
    finally:
        hub.close()

    assert "ready to train" in shown(diagnosis) and "⟦" in shown(diagnosis)
    assert "Loading weights" not in shown(diagnosis) + shown(resumed)
    assert "Run this cell again" in shown(stopped) and "Traceback" not in shown(stopped)
    assert "resuming from" in shown(resumed) and list(metrics("runs/first-hour")) == list(range(3, 121, 3))
    assert len(of_kind(resumed, "image/png")) == 1 and "\x1b[?" not in shown(resumed)  # no cursor is moved
    assert of_kind(resumed, "image/png") != of_kind(stopped, "image/png")
    assert "bits_per_byte" in of_kind(comparison, "text/html")[0]
    assert "step 1" not in shown(upload)
    assert "adapter_model.safetensors" in hub.repositories["me/keeper"]["files"]
