"""Serve GPT-2's weights, look up a sentence's embeddings, and rank the vocabulary. Downloads 548 MB once."""

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import tensorsift as ts

TOKENS = [464, 3290, 318, 257, 922]  # "The dog is a good"

weights = hf_hub_download("openai-community/gpt2", "model.safetensors")
with safe_open(weights, "pt") as file:
    local_table = file.get_tensor("wte.weight")

with ts.local("--load", weights) as c:
    table = c.stat("wte.weight")
    print(f"serving {len(c.list())} tensors, among them {table}")

    rows = c.run(ts.gather(table, TOKENS))
    assert torch.equal(
        torch.from_numpy(rows), torch.nn.functional.embedding(torch.tensor(TOKENS), local_table)
    )
    print(f"embeddings {rows.shape}: equal to PyTorch's")

    # GPT-2's output layer is its embedding table, so these are logits over the vocabulary.
    logits = local_table[TOKENS] @ local_table.T
    values, tokens = c.run(ts.topk(logits, 50))
    expected = torch.sort(logits, descending=True, stable=True)
    assert torch.equal(torch.from_numpy(values), expected.values[:, :50])
    assert torch.equal(torch.from_numpy(tokens), expected.indices[:, :50])
    print(f"top 50 of {logits.shape[1]:,} logits: equal to PyTorch's; for ' dog', {tokens[1, :5].tolist()}")
