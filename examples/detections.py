"""A detector's post-processing in one call: threshold, compact, rank, and fetch the boxes."""

import torch

import tensorsift as ts

ANCHORS, CLASSES, THRESHOLD, KEEP = 25_200, 80, 0.25, 100

torch.manual_seed(0)
scores, boxes = torch.sigmoid(2 * torch.randn(ANCHORS, CLASSES) - 8), torch.rand(ANCHORS, 4) * 640

with ts.local() as c:
    stored = c.put("scores", scores)
    candidates, _ = ts.cond_take(stored, stored > THRESHOLD)
    coordinates = ts.nonzero(stored > THRESHOLD)  # Each candidate's anchor and class.
    best, order = ts.topk(candidates, KEEP, mask=True)  # With a mask, fewer than KEEP is no error.
    winners = ts.gather(coordinates, order, axis=1)
    program = {"scores": best, "classes": winners[1], "boxes": ts.gather(boxes, winners[0])}
    print(c.explain(program))
    found = c.run(program)

anchors, classes = torch.nonzero(scores > THRESHOLD, as_tuple=True)
ranked = torch.sort(scores[anchors, classes], descending=True, stable=True)
kept = ranked.indices[:KEEP]
expected = {"scores": ranked.values[:KEEP], "classes": classes[kept], "boxes": boxes[anchors[kept]]}
for name, array in found.items():
    assert torch.equal(torch.from_numpy(array), expected[name]), name
print(f"the best {len(kept)} of {len(anchors)} detections: equal to PyTorch's")
