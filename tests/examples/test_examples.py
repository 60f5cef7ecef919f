"""The Python examples check themselves against PyTorch or Faiss."""

import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.py"))
GPT2 = "openai-community/gpt2"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path):
    if GPT2 in path.read_text():
        try:
            hf_hub_download(GPT2, "model.safetensors")
        except LocalEntryNotFoundError:
            pytest.skip("the model hub cannot be reached")
    assert "equal to" in subprocess.check_output([sys.executable, path], text=True)
