"""The Python examples check themselves against PyTorch, Faiss or Qdrant."""

import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.py"))
MODELS = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path):
    for model in (model for model in MODELS if model in path.read_text()):
        try:
            hf_hub_download(model, "model.safetensors")
        except LocalEntryNotFoundError:
            pytest.skip("the model hub cannot be reached")
    assert "equal to" in subprocess.check_output([sys.executable, path], text=True)
