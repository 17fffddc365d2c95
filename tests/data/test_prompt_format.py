import numpy as np
import pytest

from tests import makers
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.messages import as_content
from verifier.runtime.errors import UserError

DROPS_REASONING = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}"
    "{% if m.role == 'assistant' %}<end>{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant><think>\n{% endif %}"
)
CHATML = (
    "{% if messages[0].role != 'system' %}<s>system\nBe kind.<end>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def read(prompt, completion, template=makers.TEMPLATE, finished=True, **record):
    prompt_format = PromptFormat(makers.tokenizer(template), record)
    pieces = prompt_format.render(as_content(prompt), as_content(completion), finished)
    parts = prompt_format.tokenize([piece.content for piece in pieces])
    return "|".join(makers.tokenizer().decode(ids) for ids in parts)


def ids(text):
    return makers.tokenizer().encode(text)


@pytest.mark.parametrize(
    "prompt",
    [
        "2+2?",
        [say("user", "2+2?")],
        [say("User", [{"type": "text", "text": "2+2?"}], tool_calls=None)],
        "<s><user>2+2?<end>\n<assistant>",
        "<user>2+2?<end>\n<assistant>",
        ids("<s><user>2+2?<end>\n<assistant>"),
    ],
)
@pytest.mark.parametrize("completion", ["4", "4<end>", "4<end>\n", [say("assistant", "4")], np.array(ids("4<end>"))])
def test_one_roll_out_in_any_form_gives_the_same_ids_with_one_bos(prompt, completion):
    assert read(prompt, completion) == "<s><user>2+2?<end>\n<assistant>|4<end>"


def test_an_open_completion_gets_no_end_of_turn():
    assert read("q", "so ", finished=False).endswith("|so ")


@pytest.mark.parametrize(
    "completion",
    [
        "<think>\nMARK\n</think>\n\n4",
        [say("assistant", "<think>MARK\n</think>\n\n4")],
        [say("assistant", "4", reasoning_content="MARK")],
    ],
)
def test_reasoning_is_kept_under_a_template_that_drops_it(completion):
    assert read("q", completion, DROPS_REASONING) == "<s><user>q<assistant><think>\n|MARK\n</think>\n\n4<end>"


def test_a_completion_of_several_turns_keeps_the_reasoning_of_each():
    turns = [say("assistant", "A</think>call"), say("tool", "7"), say("assistant", "<think>B</think>7")]
    assert read("q", turns, DROPS_REASONING).endswith("|A</think>call<end>|<tool>7<assistant><think>\n|B</think>7<end>")


def test_the_system_prompt_goes_only_where_there_is_none():
    assert read("q", "a", system_prompt="S").startswith("<s><system>S<end>\n<user>q")
    assert read([say("system", "T"), say("user", "q")], "a", system_prompt="S").startswith("<s><system>T<end>\n<user>")


@pytest.mark.parametrize("system", ["Be kind.", "Think."])
def test_a_prompt_logged_without_its_special_tokens_gets_them_back(system):
    logged = f"system\n{system}\nuser\n2+2?\nassistant\n"
    assert read(logged, "4", CHATML) == f"<s>system\n{system}<end>\n<s>user\n2+2?<end>\n<s>assistant\n|4<end>"


def test_a_model_with_no_template_reads_the_text_as_it_is():
    assert read("2+2=", "4", None) == read([say("user", "2+2=")], "4", None) == "2+2=|4<end>"


def test_a_template_that_prints_the_date_gives_the_same_ids_each_day():
    assert read("q", "a", "{{ strftime_now('%Y') }}" + makers.TEMPLATE).startswith("2025")


def test_the_record_outranks_the_tokenizers_own_template(tmp_path):
    PromptFormat(makers.tokenizer(CHATML), {"system_prompt": "S"}).save(tmp_path / "model")
    makers.tokenizer().save_pretrained(tmp_path / "tokenizer")
    assert (
        PromptFormat.load(tmp_path / "model", tmp_path / "tokenizer")
        .render("q", "a")[0]
        .content.startswith("<s>system\nS")
    )


@pytest.mark.parametrize("other", [{"split": True}, {"special": ["<pad>", *makers.SPECIAL]}])
def test_probes_catch_another_tokenizer_and_one_that_splits_differently(tmp_path, other):
    PromptFormat(makers.tokenizer(), {}).save(tmp_path)
    assert PromptFormat.load(tmp_path)
    makers.tokenizer(**other).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not the one this model was trained with"):
        PromptFormat.load(tmp_path)


def test_token_texts_join_up_to_the_text():
    texts = PromptFormat(makers.tokenizer(), {}).token_texts(np.array(ids("é 数<end>")))
    assert texts == ["", "é", " ", "", "", "数", "<end>"]
