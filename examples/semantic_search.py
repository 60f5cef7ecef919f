"""Semantic search of the standard library's docstrings, with filters and updates. Downloads 91 MB once."""

import importlib
import inspect

import numpy as np
from qdrant_client import QdrantClient, models
from sentence_transformers import SentenceTransformer

import tensorsift as ts

MODULES = (
    "bisect collections datetime difflib fractions heapq logging math os pathlib random re shutil statistics"
)


def documents():
    """The summary of each public function and class."""
    for module in map(importlib.import_module, MODULES.split()):
        for name, member in inspect.getmembers(module, callable):
            if not name.startswith("_") and member.__doc__:
                summary = " ".join(member.__doc__.split("\n\n")[0].split())
                tags = [module.__name__, "class" if inspect.isclass(member) else "function"]
                yield {
                    "id": f"{module.__name__}.{name}",
                    "text": summary,
                    "words": len(summary.split()),
                    "tags": tags,
                }


model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
rows = list({row["text"]: row for row in documents()}.values())  # Aliases would tie.
for row, vector in zip(rows, model.encode([row["text"] for row in rows]), strict=True):
    row["vec"] = vector

qdrant, numbers = QdrantClient(":memory:"), {row["id"]: number for number, row in enumerate(rows)}
qdrant.create_collection("docs", models.VectorParams(size=384, distance=models.Distance.COSINE))
qdrant.upload_collection(
    "docs", [row["vec"].tolist() for row in rows], [row | {"vec": None} for row in rows], numbers.values()
)


def search(docs, question, tag):
    """Find the three best short descriptions that have a tag, and check them with Qdrant."""
    query = model.encode(question)
    hits = docs.search(query, k=3, where="tag in tags and words <= 20", params={"tag": tag})
    print(question)
    for key, score, text in zip(hits["id"], hits["score"], hits["text"], strict=True):
        print(f"  {score:.2f}  {key}: {text}")

    has_tag = models.FieldCondition(key="tags", match=models.MatchValue(value=tag))
    is_short = models.FieldCondition(key="words", range=models.Range(lte=20))
    expected = qdrant.query_points(
        "docs", query, query_filter=models.Filter(must=[has_tag, is_short]), limit=3
    )
    assert hits["id"] == [point.payload["id"] for point in expected.points]
    np.testing.assert_allclose(hits["score"], [point.score for point in expected.points], atol=1e-5)
    return hits["id"]


with ts.local() as c:
    docs = c.create_table("docs", rows, key="id")
    search(docs, "How do I remove a folder and all that it holds?", "function")
    first, second, _ = search(docs, "the middle value of some numbers", "statistics")

    docs.delete([first])
    docs.upsert({"id": [second], "tags": [["retired"]]})  # Its other columns stay as they are.
    qdrant.delete("docs", [numbers[first]])
    qdrant.set_payload("docs", {"tags": ["retired"]}, [numbers[second]])
    search(docs, "the middle value of some numbers", "statistics")
print("all equal to Qdrant's")
