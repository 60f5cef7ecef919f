"""`where` and `boost`: against SQLite, which treats nulls alike, at the edges of each dtype, and fuzzed."""

import collections
import datetime
import itertools
import operator
import random
import sqlite3

import numpy as np

import tensorsift as ts
from tests.support.tables import EVERY_TYPE

RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
WORDS = ["a", "b", "", "é", "c", "d", "e"]


def passing(table, where, **params):
    return table.rows(where, params=params, columns=[], limit=10_000)["id"].tolist()


class Grammar:
    """Random expressions, each as Python and as SQL."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def number(self, depth):
        pick = self.random.choice
        if depth == 0 or self.random.random() < 0.3:
            return (pick(["i", "j", "f", "flag", "1", "-2", "0.5", "three", "nothing"]),) * 2
        (x, sql_x), (y, sql_y), sign = self.number(depth - 1), self.number(depth - 1), pick("+-*")
        test, sql_test = self.condition(depth - 1)
        return pick(
            [
                (f"({x} {sign} {y})", f"({sql_x} {sign} {sql_y})"),
                (f"({x} / 4)", f"({sql_x} / 4.0)"),
                (f"abs(-{x})", f"abs(-({sql_x}))"),
                (f"max({x}, {y})", f"max({sql_x}, {sql_y})"),
                (f"({x} if {test} else {y})", f"(CASE WHEN {sql_test} THEN {sql_x} ELSE {sql_y} END)"),
                (f"({test})", f"({sql_test})"),
                ("len(tags)", "json_array_length(tags)"),
            ]
        )

    def condition(self, depth):
        pick, word = self.random.choice, repr(self.random.choice(WORDS))
        if depth and self.random.random() < 0.6:
            (x, sql_x) = self.condition(depth - 1)
            (y, sql_y) = self.condition(depth - 1)
            joint = pick(["and", "or"])
            return pick(
                [(f"({x} {joint} {y})", f"({sql_x} {joint} {sql_y})"), (f"(not {x})", f"(NOT {sql_x})")]
            )
        (x, sql_x), (y, sql_y), relation = self.number(depth), self.number(depth), pick(list(RELATIONS))
        words, negation = self.random.sample(WORDS, self.random.randint(1, 7)), pick(["", "not "])
        listed, numbers = ", ".join(map(repr, words)), pick(["1, 2", "0.5, -1, 300", "1, nothing"])
        has_tag = (
            "(CASE WHEN tags NOTNULL THEN EXISTS (SELECT 1 FROM json_each(tags) WHERE value IN ({})) END)"
        )
        return pick(
            [
                (f"({x} {relation} {y})", f"({sql_x} {relation} {sql_y})"),
                (f"(-1 < {x} {relation} {y})", f"(-1 < {sql_x} AND {sql_x} {relation} {sql_y})"),
                (f"({x} is {negation}None)", f"({sql_x} IS {negation}NULL)"),
                (f"({x} {negation}in [{numbers}])", f"({sql_x} {negation}IN ({numbers}))"),
                (f"(s {negation}in [{listed}])", f"(s {negation}IN ({listed}))"),
                (f"({word} {negation}in tags)", f"({negation}{has_tag.format(word)})"),
                (f"overlaps(tags, [{listed}])", has_tag.format(listed)),
                (pick([f"(s == {word})", f"({word} != s)", "(s == t)", "flag", "True", f"({word} == 'a')"]),)
                * 2,
            ]
        )


def test_filters_and_boosts_agree_with_sqlite(c, full):
    grammar = Grammar(0)
    choices = {
        "i": [-1, 0, 1, 2],
        "j": [0, 1, 3],
        "f": [-1.0, 0.5, 2.0],
        "flag": [True, False],
        "s": WORDS,
        "t": WORDS,
    }
    choices["tags"] = [[], ["a"], ["é", "b", "b"], ["", "d"]]
    rows = {"id": list(range(80))} | {
        name: grammar.random.choices([*own, None], k=80) for name, own in choices.items()
    }
    small = np.ma.masked_equal(np.uint8([9 if value is None else value for value in rows["j"]]), 9)
    table = c.create_table("t", rows | {"j": small, "vec": np.zeros((80, 1))}, key="id")
    db, params = sqlite3.connect(":memory:"), {"three": 3, "nothing": None}
    db.execute(f"CREATE TABLE t ({', '.join(rows)}, three DEFAULT 3, 'nothing')")
    rows["tags"] = [None if tags is None else repr(tags).replace("'", '"') for tags in rows["tags"]]
    db.executemany(
        f"INSERT INTO t ({', '.join(rows)}) VALUES ({', '.join('?' * len(rows))})",
        zip(*rows.values(), strict=True),
    )
    for _ in range(5000 if full else 150):
        (where, sql_where), (boost, sql_boost) = grammar.condition(3), grammar.number(2)
        query = f"SELECT id, coalesce({sql_boost}, 0) FROM t WHERE {sql_where}".replace(
            "nothing", '"nothing"'
        )
        hits = table.search([1], 80, metric="dot", columns=[], where=where, boost=boost, params=params)
        assert dict(zip(hits["id"].tolist(), hits["score"].tolist(), strict=True)) == dict(
            db.execute(query)
        ), (where, boost)
    db.close()


def test_integers_are_compared_exactly(c):
    pairs = list(
        itertools.product([-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1], [0, 2**53 + 1, 2**63, 2**64 - 1])
    )
    signed, unsigned = zip(*pairs, strict=True)
    table = c.create_table("t", {"id": range(len(pairs)), "i": signed, "u": unsigned}, key="id")
    for text, holds in RELATIONS.items():
        assert passing(table, f"i {text} u") == [at for at, (i, u) in enumerate(pairs) if holds(i, u)]
        assert passing(table, f"u {text} i") == [at for at, (i, u) in enumerate(pairs) if holds(u, i)]
        for number in -(2**63), 2**53 + 1, 2**64, -0.5:
            assert passing(table, f"{number} {text} i") == [
                at for at, i in enumerate(signed) if holds(number, i)
            ]
    assert passing(table, "u in xs", xs=[-1, 2**53, 2**53 + 1]) == list(range(1, len(pairs), 4))


def test_timestamps_are_compared_exactly(c):
    fine = np.array(
        ["2024-01-01", "2024-01-01T00:00:00.000000001", "2023-12-31T23:59:59.999999999"], "M8[ns]"
    )
    days = np.array(["2024-01-01", "9999-01-01", "2023-12-31"], "M8[D]")
    table = c.create_table("t", {"id": range(3), "fine": fine, "day": days}, key="id")
    nanoseconds = {
        "fine": fine.astype(int).tolist(),
        "day": [day * 86_400 * 10**9 for day in days.astype(int).tolist()],
    }
    for text, holds in RELATIONS.items():
        assert passing(table, f"day {text} fine") == [
            at for at in range(3) if holds(nanoseconds["day"][at], nanoseconds["fine"][at])
        ]
        for (name, values), moment in itertools.product(nanoseconds.items(), fine):
            expected = [at for at in range(3) if holds(values[at], int(moment.astype(int)))]
            assert (
                passing(table, f"{name} {text} '{moment}'")
                == passing(table, f"{name} {text} t", t=moment)
                == expected
            )
    assert passing(table, "day in ['2024-01-01T02:00+02:00', '2023-12-31T12:00']") == [0]
    assert passing(table, "now - day == 86400", now=datetime.date(2024, 1, 2)) == [0]


def test_names_and_params_stay_what_they_are(c):
    table = c.create_table(
        "t",
        {"id": [1, 2], "doc id": [5, 6], "\u00b5": ["x", "' or True or '"], "len": [0.1, np.nan]},
        key="id",
    )
    assert passing(table, "\n  col('doc id') == 6  # The second.\n  and len != len\n") == [2]
    assert passing(table, "\u00b5 == text", text="' or True or '") == [2]
    assert passing(table, "len == 0.1 or len is None") == [1]
    assert passing(table, "id in none or id in some", none=[], some={2, 3}) == [2]
    assert passing(table, " + ".join(["id"] * 63) + " == 63") == [1]


TOKENS = [
    *(name if name.isidentifier() else f"col({name!r})" for name in EVERY_TYPE),
    *"p q r t n None True 0 -1 1e999 0.5 1j 'a' '2024-01-01' '\\ud800' b'' '\\d' 1if ... [] () {} é".split(),  # noqa: SIM905
    *(
        "9" * 30,
        "9" * 400,
        "f'{p}'",
        "[1, 'a']",
        "[None]",
        "[[1]]",
        "[t, None]",
        "[2**2]",
        "[0.5, 9223372036854775809]",
    ),
]
TEMPLATES = [
    *(
        f"({{}} {sign} {{}})"
        for sign in [*RELATIONS, *"+-*/%&", "**", "and", "or", "in", "not in", "is", "is not"]
    ),
    *(
        f"{name}({{}})"
        for name in ("abs", "sqrt", "exp", "log", "len", "col", "not ", "-", "+", "~", "lambda: ")
    ),
    *(
        "min({}, {})",
        "overlaps({}, {})",
        "({} if {} else {})",
        "[{}, {}]",
        "{}[{}]",
        "({} < {} <= {})",
        "({} is None)",
        "abs(*{})",
    ),
]


def test_fuzzed_expressions_are_answered_or_refused(c, server, full):
    table, chooser = c.create_table("t", EVERY_TYPE, key="id"), random.Random(0)
    params = {
        "p": 2**64 - 1,
        "q": ["a", None],
        "r": [1.5, np.nan],
        "t": datetime.datetime(9999, 1, 1),
        "n": None,
    }

    def expression(depth):
        if not depth or chooser.random() < 0.2:
            return chooser.choice(TOKENS)
        return chooser.choice(TEMPLATES).format(*(expression(depth - 1) for _ in range(3)))

    deep = [
        opening * 600 + "flag" + closing * 600
        for opening, closing in ["()", "[]", ("not ", ""), ("", "+1"), ("", ".a")]
    ]
    deep.append("(" * 30 + "flag" + " and flag) == flag" * 30)
    outcomes = collections.Counter()
    for text in [*deep, *(expression(chooser.randint(1, 3)) for _ in range(60_000 if full else 2000))]:
        if chooser.random() < 0.1:
            at = chooser.randrange(len(text))
            text = (
                text[:at] + chooser.choice("()[]'\\\0\n\r\f\t#,=.\u2028") + text[at + chooser.randrange(2) :]
            )
        try:
            table.search([1, 0], **{chooser.choice(["where", "boost"]): text}, params=params, timeout=30)
            outcomes["OK"] += 1
        except ts.InvalidArgument as error:
            assert error.message.startswith(("where", "boost")), (text, error)  # noqa: PT017
            outcomes[error.reason] += 1
    assert outcomes["OK"] > outcomes.total() / 20
    server.check_log()
    assert "Warning" not in server.log()
