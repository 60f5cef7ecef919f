"""Filtered nearest neighbours among GPT-2's embeddings, with updates. Downloads 548 MB once."""

import json
from pathlib import Path

import faiss
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import tensorsift as ts

with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "numpy") as file:
    vectors = file.get_tensor("wte.weight")
vocabulary = json.loads(Path(hf_hub_download("openai-community/gpt2", "vocab.json")).read_text("utf-8"))
words = [word.replace("Ġ", " ") for word in sorted(vocabulary, key=vocabulary.get)]
lengths, live = np.array([len(word) for word in words]), np.ones(len(words), bool)
query = vectors[words.index(" dog")]


def search(c, label):
    """Find the five nearest live tokens of six characters or more in one call, and check them with Faiss."""
    allowed = c["live"] & (c["lengths"] >= 6)
    scores, at = c.run(ts.topk(ts.score(c["vectors"], query, metric="cosine"), 5, mask=allowed))
    print(f"{label}: {[words[row] for row in at]}")

    rows = np.flatnonzero(live & (lengths >= 6))
    unit = vectors[rows] / np.linalg.norm(vectors[rows], axis=1, keepdims=True)
    expected_scores, expected = faiss.knn(
        query[None] / np.linalg.norm(query), unit, 5, faiss.METRIC_INNER_PRODUCT
    )
    np.testing.assert_array_equal(at, rows[expected[0]])
    np.testing.assert_allclose(scores, expected_scores[0], atol=1e-5)
    return at


with ts.local() as c:
    c.run(store={"vectors": vectors, "lengths": lengths, "live": live})
    nearest = search(c, "near ' dog'")

    # Add a row to the table and to its columns. All three are appended to in place, in one commit.
    blend = (query + vectors[words.index(" puppy")])[None] / 2
    added = {"vectors": blend, "lengths": [9], "live": [True]}
    c.run(store={name: ts.concat([c[name], rows]) for name, rows in added.items()})
    words.append("dog+puppy")
    vectors, lengths, live = np.concatenate([vectors, blend]), np.append(lengths, 9), np.append(live, True)
    search(c, "with a new row")

    c.put("live", ts.scatter(c["live"], nearest[:2], False))
    live[nearest[:2]] = False
    search(c, "with two rows retired")
print("all equal to Faiss's")
