"""The Python examples check themselves against PyTorch or Faiss. Here too is the SDK beside PyTorch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

import tensorsift as ts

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


def test_torch_tensors_are_operands():
    x = torch.arange(12.0).reshape(3, 4)
    with ts.local() as c:
        for tensor in (x, x.T, x.bfloat16()[:, ::2], x.half(), x > 5, torch.nn.Parameter(x), x[1, 1]):
            back = c.run(c.put("x", tensor))
            assert f"torch.{back.dtype}" == str(tensor.dtype)
            np.testing.assert_array_equal(back.astype("f4"), tensor.detach().float())
        assert c.run(ts.topk(x, torch.tensor(1))[1]).tolist() == [[3]] * 3
        assert c.run(x > c.put("five", np.float32(5))).sum() == 6
        with pytest.raises(ts.InvalidArgument, match="complex64"):
            c.put("x", x * 1j)
