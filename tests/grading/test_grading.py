"""Where the answer is, what it equals, and which gold answers can be used."""

import math
import sys

import pytest

from tests import launch
from tests.makers import write_jsonl
from verifier.data.reasoning import opens_reasoning
from verifier.grading import answers
from verifier.grading.grader_pool import Grader
from verifier.grading.graders import check_gold, grade

# A reply, a gold answer that it matches, and one that it does not.
REPLIES = [
    (r"so 3 in all. \boxed{1,000}", "working\n#### 1,000", 3),
    ("She has 5 + 13 = 18 eggs.\nA: 18", 18, 13),
    ("The answer needs $2$ steps.\n#### 1,250", 1250, 2),
    (r"\boxed{\sqrt{4}}", r"The answer is \boxed{2}.", 4),
    (r"The answer is $\frac{3}{8}$", "0.375", 3),
    (r"18, or rather \boxed{19}", ["19"], 18),
    (r"The final answer is $6$. I hope so. But recounting gives \boxed{9}", {"ground_truth": ["9"]}, 6),
    ("That leaves **47** marbles.", '{"ground_truth": "47"}', 4),
    ("The answer is 7/9.", r"$\frac{7}{9}$", 7),
    ("The answer is 7/9.<|im_end|>", r"['\frac{7}{9}']", 7),
    ("It rose by 45%.", "0.45", 4.5),
    (r"<think>\boxed{3}? No.</think>It is 8.", 8, 3),
    (r"\boxed{3}? No.</think>It is 8.", "So we find that there are 8.", 3),
    (r"[THINK]\boxed{3}[/THINK]8", 8, 3),
    (r"<|channel|>analysis<|message|>\boxed{3}<|end|><|start|>assistant<|channel|>final<|message|>8<|return|>", 8, 3),
    ('```json\n{"answer": 21, "why": "3 weeks of 7"}\n```', 21, 7),
    (r'{"final_answer": "\\frac{\\pi}{2}"}', r"\pi/2", 2),
    (r'{"answer": "\frac{1}{4}"}', 0.25, 4),
    ("<answer>x^2 + 1</answer>", "1+x^2", 1),
    ("<answer>She is left with 12 pens.</answer> That took 3 steps.", 12, 3),
    ("<answer>New York</answer>", r"\text{New York}", "York"),
    (r"\boxed{0.00007}", 7e-05, 7),
    ("The answer is 4e-9.", "0.000000004", 4),
    (r"\boxed{6.02 \times 10^{23}}", 6.02e23, "6.03e23"),
    (r"\boxed{1.6 \times 10^{-19}}", "1.6e-19", "1.7e-19"),
    (r"\boxed{2e-1}", "-1 + 2e", 2),
    (r"\boxed{0.00000003}", r"3 \cdot 10^{-8}", 0),
    (r"\boxed{\frac{1}{2^{99}}}", "2^{-99}", r"\frac{1}{2^{98}}"),
    (r"\boxed{(1, 0.00000003)}", "(1, 3e-8)", "(1, 4e-8)"),
    (r"\boxed{0.033333}", r"\frac{1}{30}", "0.0333"),
    ("Among the 5 choices, the answer is **D**.", "D", 5),
    ("Answer: A total of 14.", 14, "A"),
    ("Answer: B\nIt is the only one above 3.", "B", 3),
    ("The answer is B because 3 is odd.", "B", 3),
    ("Answer: A.\nNo, the answer is 12", 12, "A"),
    (r"I should use \boxed{}. It is 5", 5, 0),
    ("E", "(E)", "A"),
    (r"$\boxed{\textbf{(C) } 40}$", "C", "B"),
    (r"$\boxed{\textbf{(C)}\ \frac{1}{2}}$.", 0.5, 2),
    (r"After 2 stops: \boxed{6:00}", "6:00", "8:00"),
    (r"There are 2 cases, so \boxed{?!}", "?!", 2),
    (r"\boxed{x \ge 1}", r"[1, \infty)", r"(1, \infty)"),
    # A variable is no unit, and a unit no variable.
    (r"\boxed{4s}", "4s", 4),
    (r"\boxed{x + 2d}", "2d + x", "x + 2"),
    (r"\boxed{2 bc}", "2cb", 2),
    (r"\boxed{8h \text{ cm}}", "8h", 8),
    ("The answer is 2x + 1.", "1 + 2x", 2),
    (r"\boxed{12\,\mathrm{m/s}^2}", 12, 144),
    (r"\boxed{5cm^2}", r"5 \text{ cm}^2", 25),
    (r"\boxed{18 apples}", 18, 1),
    (r"\boxed{20°C}", 20, 2),
    (r"\boxed{21^{\text{st}}}", "21st", 2),
    (r"\boxed{3 \text{ or } 4 \text{ cm}}", "4, 3", 3),
    ("It takes 5" + " days" * 60, 5, 60),
    ("It is 50m long.", 50, 5),
    (r"\boxed{4 \quad \text{kg} \cdot \text{s}^{-1}}", 4, 0.25),
    (r"\boxed{4 \cdot \text{cost}}", r"4 \cdot \text{cost}", 4),
    (r"\boxed{80 km/h}", 80, 8),
    (r"\boxed{3 \text{ e-mails}}", 3, "3e"),
    (r"\boxed{30 \text{ fourth graders}}", 30, 7.5),
    (r"\boxed{€12}", 12, 1),
    (r"\boxed{7 tenths}", "7 tenths", 7),
    (r"\boxed{4 \text{ and a half}}", r"4 \text{ and a half}", 4),
    (r"\boxed{\frac{1}{4} \text{ million}}", r"\frac{1}{4} \text{ million}", 0.25),
    # A number is read whole.
    ("The answer is negative 8.", -8, 8),
    (r"\boxed{3 millions}", 3000000, 3),
    (r"\boxed{1\,250\,000}", 1250000, 251),
    (r"\boxed{15 200}", r"15\,200", 215),
    (r"\boxed{2\,3/4}", 2.75, "23/4"),
    (r"\boxed{\log_2\,8}", 3, 28),
    (r"\boxed{3\,4}", 34, 7),
    ("The answer is 1.5 billion.", "1,500,000,000", 1.5),
    (r"\boxed{\$4 \text{ million dollars}}", "4 million", 4),
    ("The answer is 2 2/3 cups.", "8/3", 2),
    ("So we get -1½", -1.5, -5.5),
    # Order and base count.
    (r"\boxed{CAB}", r"\text{CAB}", "ABC"),
    (r"\boxed{C A B}", "CAB", "A B C"),
    (r"\boxed{silent}", "Silent", "listen"),
    (r"\boxed{ba}", "ab", "b"),
    (r"\boxed{101_{2}}", "101_2", "101_3"),
    (r"\boxed{34₇}", 34, "34_8"),
    # Unicode, in a box and in a sentence.
    ("The answer is 16π cm².", r"16\pi", 16),
    ("After 3 steps, it costs $5 and $7 and covers 3π/4", r"\frac{3\pi}{4}", 3),
    ("The answer is (1 + √5)/2.", r"\frac{1+\sqrt5}{2}", 1),
    ("The answer is 2∛4.", r"2\sqrt[3]{4}", 2),
    ("The answer is \u22123/4.", -0.75, 0.75),
    ("The answer is 5².", 25, 52),
    (r"\boxed{2πr}", r"2 \pi r", r"2\pi"),
    # Where the answer stands.
    ("Answer: She goes 24 times, for 3 hours each. The answer is 72.", 72, 24),
    ("#### 41\n\nChecked in 3 ways.", 41, 3),
    ("#### 1\nAdd.\n#### 2\nSo \\boxed{9}", 9, 2),
    ('<tool_call>{"name": "f", "arguments": {"answer": 5}}</tool_call><tool_response>4</tool_response>It is 6', 6, 5),
    ('{"name": "check", "parameters": {"answer": "5"}}\nIt is 6', 6, 5),
    ('Not 3. <tool_call>{"name": "submit", "arguments": {"answer": 5}}</tool_call>', 5, 3),
    ('check({"answer": 5}) failed. \\boxed{6}', 6, 5),
]


@pytest.mark.parametrize(("reply", "right", "wrong"), REPLIES)
def test_a_reply_is_graded_and_votes_by_its_final_answer(reply, right, wrong):
    assert (grade(reply, right), grade(reply, wrong)) == (1, 0)
    assert [answers.same(answers.gold(gold), answers.extract(reply)) for gold in (right, wrong)] == [True, False]


@pytest.mark.parametrize(
    "reply", ["I give up", r"<think>\boxed{4}", r"<think>a</think>4<think>or", "<answer></answer>"]
)
def test_a_reply_may_have_no_answer(reply):
    assert grade(reply, 4) == 0 and answers.extract(reply) is None


@pytest.mark.parametrize(
    ("prompt", "opened"),
    [
        ("<user>q<assistant><think>\n", True),
        ("<user>q<assistant><think>\nFirst,", True),
        ("<user>q<assistant><think>\n\n</think>\n\n", False),
        ("<user>Begin with a <think> tag.<assistant>", False),
    ],
)
@pytest.mark.parametrize("grader", ["math", "exact"])
def test_reasoning_that_the_prompt_opened_must_close(prompt, opened, grader):
    assert grade("4", 4, opens_reasoning(prompt), grader) == (not opened)
    assert grade("5?</think>4", 4, opens_reasoning(prompt), grader) == 1


@pytest.mark.parametrize(
    "gold", [None, math.nan, "NaN", math.inf, " ", [], [1, 2], {"a": 1}, {"ground_truth": None}, "x\n####", r"\boxed{}"]
)
def test_an_unusable_gold_answer_is_refused(gold):
    with pytest.raises(ValueError, match="gold answer"):
        check_gold(gold)


def test_collect_refuses_an_unusable_gold_answer_with_its_row(lm, tmp_path, capsys):
    data = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": math.nan}])
    with pytest.raises(SystemExit, match="2"):
        launch.command("collect", policy=lm, data_path=data, output_path=tmp_path / "out.jsonl")
    assert "2: the gold answer" in capsys.readouterr().err


def test_pages_of_punctuation_do_not_hide_the_answer():
    assert grade(("-" * 80 + "\n") * 100 + "The answer is B.", "B") == 1


def test_equal_replies_are_graded_apart_if_one_prompt_opened_the_reasoning():
    grader = Grader("math", 30)
    with grader.workers:
        assert grader.grade([("4", 4), ("4", 4), (None, 4)], [False, True, False]) == [1, 0, 2]


def test_a_graders_identity_follows_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source, identities = tmp_path / "edited_grader.py", []
    for verdict in (True, True, False):
        source.write_text(f"def judge(completion, answer):\n    return {verdict}\n")
        identities.append(Grader(f"{source}:judge", 1).identity)
    assert identities[0] == identities[1] != identities[2]
    check_gold([{"input": 1}, {"input": 2}], f"{source}:judge")
