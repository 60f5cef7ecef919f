"""The manual's Python examples run as printed."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import tensorsift as ts

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SESSION = re.compile(r"```pycon\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SESSION.search(page.read_text())], ids=lambda p: p.name
)
def test_examples(c, page):
    text, names = "\n".join(SESSION.findall(page.read_text())), {"c": c, "ts": ts, "np": np}
    examples = doctest.DocTestParser().get_doctest(text, names, page.name, str(page), 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted
    assert not failed
