"""Scorers, and the intervals and verdicts that are made of them."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import tiny
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest
from scipy import stats

from surefit import scores
from surefit.base.errors import UserError
from surefit.comparison.intervals import measure
from surefit.data.dialect import without_reasoning
from surefit.data.requests import Answer, Request, passages, read_references
from surefit.data.schema import Columns


def rows_of(references):
    return [Request("?", reference) for reference in references]


def answers_of(texts):
    return [Answer(text, without_reasoning(text)) for text in texts]


@pytest.mark.parametrize(
    ("name", "answer", "reference", "expected"),
    [
        ("rouge_l", "오늘 날씨가 정말 좋다", "오늘 날씨가 좋다", 600 / 7),
        ("rouge_l", "«Маяк» горит всю ночь", "всю ночь маяк горит!", 50),
        ("token_f1", "«Маяк» горит всю ночь", "всю ночь маяк горит!", 100),
        ("rouge_l", "灯塔的光在夜里很明亮", "灯塔的光在夜里最明亮", 90),
        ("rouge_l", "दिन में मेला", "दान मैं माली", 0),
        ("rouge_l", "", "маяк", 0),
        (
            "bleu",
            "灯塔的光在夜里很明亮",
            "灯塔的光在夜里最明亮",
            100 * (9 / 10 * 7 / 9 * 5 / 8 * 4 / 7) ** 0.25,
        ),
        ("exact_match", " Yes. ", "yes", 100),
        ("exact_match", "\u1112\u1161\u11ab", "한", 100),
        ("exact_match", "-5", "5", 0),
        ("exact_match", "<think>no</think>\nyes", "yes", 100),
        ("last_number", "<think>it may be 72", "72", 0),
        ("last_number", "3 + 4 makes $1,200.00.", "so\n#### 1200", 100),
        ("last_number", "итого 1\u00a0200,5", "1200.50", 100),
        ("last_number", "10-5", "-5", 0),
        ("last_number", "it is −.5", "-1/2", 100),
        ("last_number", "about 1e-5", "0.00001", 100),
        ("last_number", "3/4", "1/4", 0),
        ("last_number", r"\frac{3}{5}", r"\frac{2}{5}", 0),
        ("last_number", r"it is $\frac{3}{5}$", "5", 0),
        ("last_number", r"it is $\frac{3}{5}$", "0.6", 100),
        ("last_number", r"$2{,}400$", "2400", 100),
        ("last_number", r"so \boxed{\$1,200}.", "1200", 100),
        ("last_number", r"\boxed{25\%}", "25", 100),
        ("last_number", r"3\sqrt{2}", "2", 0),
        ("last_number", "5²", "52", 0),
        ("last_number", "12 m²", "12", 100),
        ("last_number", "1½", "1,5", 100),
        ("last_number", "1.234.567", "1234567", 100),
        ("last_number", "at 3:45", "45", 0),
        ("last_number", "(2, 6)", "(2, 6)", np.nan),
        ("last_number", "x + 1", "x + 1", np.nan),
        ("math", "It is (x+1)^2", "x^2 + 2x + 1", 100),
        ("math", "Ответ: 2π", r"2\pi", 100),
        ("math", r"Let $n$ be the count. Then it is 12.", "3 + 9 = 12\n#### 12", 100),
        ("math", "<answer>0,5</answer>", r"\frac12", 100),
        ("math", "", "1", 0),
        *(
            (name, answer, reference, expected)
            for name in ("last_number", "math")
            for answer, reference, expected in [
                (r"\[ 2 + 16 = 18 \text{ eggs} \]", "18", 100),
                (r"\text{Total} = 18 \text{ eggs}", "18", 100),
                (r"She earns \boxed{18} dollars in 2 days.", "18", 100),
                (r"\boxed{3}. Wait, no: \boxed{5}", "5", 100),
                (r"\boxed{x=5}", "5", 100),
                (r"\boxed{5 cm}", "5", 100),
                (r"\boxed{3{,}5}", "3,5", 100),
                ("It is .5", "0.5", 100),
                ("2**3", "23", 0),
                ("Ответ: –5", "-5", 100),
                ("답은-5", "5", 0),
                ("1만 2000원", "12000", 100),
                ("1억 2천만 원", "120000000", 100),
                ("3만 원", "3", 0),
            ]
        ),
        ("math", r"\boxed{2, -1}", "-1,2", 100),
        ("math", r"\boxed{2} and \boxed{3}", "2, 3", 100),
        ("math", r"\boxed{a^2+ab}", "a^2 + ab", 100),
        ("math", r"\boxed{3}", "3ab", 0),
        ("math", r"\boxed{5}", "5!", 0),
        ("math", "90", r"90^\circ", 100),
        ("json_fields", '{"a": 1, "b": {"c": 2}, "d": 0}', '{"a": 1.0, "b": {"c": 3}}', 100 / 3),
        ("exact_match", "1.0", "1", 100),
        ("exact_match", "3.10", "3.1", 0),
        ("json", '```json\n{"b": [1.0], "a": "등대"}\n```', '{"a": "\\ub4f1\\ub300", "b": [1]}', 100),
        ("json", '{"a": 1}', '{"a": true}', 0),
        ("json", "{", "{}", 0),
    ],
    ids=lambda value: value if value in scores.SCORES else "",
)
def test_a_score_of_one_row(name, answer, reference, expected):
    score = scores.load(name).score(rows_of([reference]), answers_of([answer]))
    assert score == pytest.approx(expected, abs=0.05, nan_ok=True)


@pytest.mark.parametrize(
    ("references", "first"),
    [
        (["일상", "이별", "사랑"] * 2, "exact_match"),
        (["0", "1"] * 2, "exact_match"),
        ([f"Two and two are four.\n#### {number}" for number in range(9)], "last_number"),
        ([*map(str, range(40)), r"\sqrt{2}"], "math"),
        ([f"set volume {number}" for number in range(9)], "exact_match"),
        ([f"C:\\Users\\x{number}" for number in range(9)], "exact_match"),
        ([f"It takes two steps. The answer is {number}." for number in range(9)], "last_number"),
        (["2024-01-05", "2024-05-01", "2023-02-11"], "exact_match"),
        (['{"a": 1}', "[2]"], "json"),
        (["1989년 2월 15일", "임종석"], "exact_match"),
        (tiny.sentences(9), "chrf"),
    ],
)
def test_the_score_suits_the_references(references, first):
    assert scores.suited_to(rows_of(references))[0][0] == first


REWARDS = """
def by_column(completions, weight, **kwargs):
    return [None if w is None else w * len(each) for each, w in zip(completions, weight)]

async def of_turns(prompts, completions, **kwargs):
    return [len(asked) + ("<think>" in said[0]["content"]) for asked, said in zip(prompts, completions)]

def raising(completions, **kwargs):
    return [1 / 0]

def one_number(completions, **kwargs):
    return 1.0
"""


def test_a_function_is_called_as_trl_calls_a_reward():
    Path("own.py").write_text(REWARDS)

    def read(*rows):
        return read_references(str(tiny.write_rows(Path("rows.jsonl"), rows)), Columns(), None, [])

    plain = read({"prompt": "a", "completion": "b", "weight": 0.5}, {"prompt": "c", "completion": "d"})
    assert scores.tried(["own.py:by_column"], plain)[0].score(plain, answers_of(["abc", "d"])) == 1.5
    turns = read({"messages": [{"role": role, "content": "a"} for role in ("user", "assistant")]})
    assert scores.load("own.py:of_turns").score(turns, answers_of(["<think>a</think>b"])) == 2
    for name, told in [
        ("own.py:raising", "ZeroDivisionError.* in line 9"),
        ("own.py:one_number", "returned 1.0 for 2 answers"),
        ("own.py:absent", "has no function"),
        ("other.py:f", "no file other.py"),
        ("accuracy", "one of exact_match"),
        ("last_number", "cannot read the references"),
    ]:
        with pytest.raises(UserError, match=told):
            scores.tried([name], plain)


def test_passages_hold_the_whole_text():
    text = " ".join(tiny.sentences(90)) + "등" * 999
    assert "".join(passages(text)) == text and max(len(each.encode()) for each in passages(text)) <= 1000


def of_means(*values, name="score", **settings):
    scorer = scores.Scorer(name, lower_is_better=name == "bits_per_byte")
    return measure(scorer, np.array(list(map(scores.for_a_mean, values))), **settings)


def right_and_wrong(won, lost, rows=300):
    same = [100, 0] * ((rows - won - lost) // 2)
    return [0] * won + [100] * lost + same, [100] * won + [0] * lost + same


@pytest.mark.parametrize(("won", "lost"), [(15, 1), (1, 15), (5, 0), (6, 0), (12, 5), (40, 20), (0, 0)])
def test_a_verdict_on_right_and_wrong_answers_is_the_exact_sign_test_s(won, lost):
    first, other = right_and_wrong(won, lost)
    result = of_means(first, other)
    is_clear = won + lost and stats.binomtest(won, won + lost).pvalue < 0.05
    (difference,) = result.differences
    assert difference.verdict == ("unclear" if not is_clear else "better" if won > lost else "worse")
    assert (difference.won, difference.lost) == (won, lost)
    expected = stats.binomtest(sum(other) // 100, len(other)).proportion_ci(method="wilson")
    assert result.scores[1][1:] == pytest.approx([100 * end for end in expected])


def test_intervals_agree_with_scipy_s_bootstrap():
    random = np.random.default_rng(0)
    first = random.gamma(4, 10, 400)
    other = first + random.normal(0.5, 8, 400)
    result = of_means(first, other)
    for ours, values in ((result.scores[0], first), (result.differences[0], other - first)):
        expected = stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
        assert (ours.low, ours.high) == pytest.approx(expected, abs=0.03 * (expected.high - expected.low))


@pytest.mark.parametrize(
    ("name", "metric"), [("bleu", BLEU(tokenize="intl")), ("chrf", CHRF())], ids=["bleu", "chrf"]
)
def test_corpus_scores_and_verdicts_agree_with_sacrebleu_s_paired_test(name, metric):
    random, references = np.random.default_rng(0), tiny.sentences(120)
    systems = [
        [" ".join(word for word in text.split() if random.random() > dropped) for text in references]
        for dropped in (0.3, 0.29, 0.18, 0.42)
    ]
    named = list(zip("abcd", systems, strict=True))
    theirs = list(PairedTest(named, {name: metric}, [references], "ar", n_samples=1000)()[1].values())[1]
    scorer = scores.load(name)
    numbers = np.array([scorer.of_rows(rows_of(references), answers_of(own)) for own in systems])
    ours = [measure(scorer, numbers[[0, at]], 2000) for at in (1, 2, 3)]
    assert [each.scores[1].value for each in ours] == pytest.approx([each.score for each in theirs[1:]])
    assert [each.differences[0].verdict for each in ours] == ["unclear", "better", "worse"]
    assert [each.p_value < 0.05 for each in theirs[1:]] == [False, True, True]


@pytest.mark.parametrize(
    ("models", "rows", "kind"), [(2, 60, "binary"), (2, 12, "skewed"), (5, 30, "skewed")]
)
def test_equal_models_seldom_get_a_verdict(models, rows, kind):
    random, verdicts = np.random.default_rng(0), 0
    for _ in range(1000):
        values = random.random(rows) * random.exponential(size=(models, rows))
        result = of_means(*(100 * (values > 0.3) if kind == "binary" else values))
        verdicts += any(each.verdict != "unclear" for each in result.differences)
    assert 10 <= verdicts <= 60


def test_the_advised_number_of_rows_decides():
    (unclear,) = of_means(*right_and_wrong(12, 6)).differences
    more = unclear.rows_needed / 300
    assert unclear.verdict == "unclear" and 2 < more < 6
    larger = right_and_wrong(round(12 * more), round(6 * more), unclear.rows_needed)
    assert of_means(*larger).differences[0].verdict == "better"


def test_fewer_bits_are_better_and_a_row_without_a_number_counts_for_no_model():
    result = of_means([2, 3] * 9 + [None, 0], [1, 2] * 9 + [99, None], name="bits_per_byte")
    assert (result.rows, result.differences[0].value, result.differences[0].verdict) == (18, -1, "better")


MODULE = """
import sys
from concurrent.futures import ProcessPoolExecutor
import torch
from ..limits import LONGEST

print("imported")

def pooled(completions, **_):
    with ProcessPoolExecutor(1) as pool:
        return list(pool.map(room, completions))

def room(text): return LONGEST - len(text)
def narrow(completions, **_): return torch.ones(len(completions), dtype=torch.bfloat16)
def exits(completions, **_): sys.exit(0)
async def waits(completions, **_): return [2] * len(completions)
"""


def test_a_file_of_functions_is_imported_once_as_a_module(capsys):
    Path("tide/scoring").mkdir(parents=True)
    for name, text in {
        "__init__": "",
        "limits": "LONGEST = 9",
        "scoring/__init__": "",
        "scoring/own": MODULE,
    }.items():
        Path(f"tide/{name}.py").write_text(text)

    def score(name):
        return scores.load(f"tide/scoring/own.py:{name}").score(rows_of(["a"]), answers_of(["abc"]))

    async def as_in_a_notebook():
        return score("waits")

    assert (score("pooled"), score("narrow"), asyncio.run(as_in_a_notebook())) == (6, 1, 2)
    with pytest.raises(UserError, match="raised SystemExit"):
        score("exits")
    assert capsys.readouterr().out == "imported\n"
    Path("tide/scoring/own.py").write_text(MODULE.replace("[2]", "[3]"))
    assert score("waits") == 3


def test_references_that_are_labels_are_offered_as_a_flag(capsys):
    rows = [Request("?", reference=label) for label in ("Отдел продаж", "Склад") * 3]
    scores.chosen((), rows)
    assert "add --labels 'Отдел продаж' 'Склад'" in " ".join(capsys.readouterr().out.split())
    scores.chosen((), rows, ("Отдел продаж", "Склад"))
    assert "--labels" not in capsys.readouterr().out
