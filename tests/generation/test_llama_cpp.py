"""`collect` and `search` against a real `llama-server`, with the local policy on the same weights as the reference."""

import shutil
import subprocess
from contextlib import suppress
from itertools import pairwise

import httpx
import pytest
import torch
import transformers

from tests import launch, makers

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A base model whose next token follows from the last alone. Its GGUF knows neither of its stop tokens."""
    gguf = pytest.importorskip("gguf")
    folder, tokenizer, width = tmp_path_factory.mktemp("chain"), makers.tokenizer(), 288
    shape = {"hidden_size": width, "head_dim": 72, "num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    lm = transformers.AutoModelForCausalLM.from_config(makers.config("llama", **shape, eos_token_id=makers.TOOL))
    weights = lm.state_dict()
    for name, weight in weights.items():
        weight.fill_("norm" in name)
    weights["model.embed_tokens.weight"].copy_(torch.eye(len(tokenizer), width))
    spelled = [*tokenizer.encode("c"), *(tokenizer.encode(letter)[0] for letter in "<end>!"), makers.END]
    for chain in [spelled, *(tokenizer.encode(text) for text in ("a🦉é数=7<end>", "b1<tool>z", "<end>z", "wxyx"))]:
        for token, following in pairwise(chain):
            weights["lm_head.weight"][following, token] = 5
    lm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_feed_forward_length(lm.config.intermediate_size)
    writer.add_head_count(lm.config.num_attention_heads)
    writer.add_head_count_kv(lm.config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(lm.config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in makers.SPECIAL else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([". Ċ"])
    writer.add_bos_token_id(makers.BOS)
    writer.add_eos_token_id(makers.BOS)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in weights.items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder


@pytest.fixture(scope="module")
def url(model):
    """Two slots of 256 tokens."""
    port = launch.free_port()
    words = f"--host 127.0.0.1 --port {port} -c 512 -np 2 -t 1".split()

    def is_up():
        assert server.poll() is None, (model / "log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    with (model / "log").open("w") as log:
        server = subprocess.Popen(["llama-server", "-m", model / "model.gguf", *words], stdout=log, stderr=log)
    try:
        launch.wait_until(is_up)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def run(model, tmp_path):
    chats = [[{"role": "user", "content": "Go"}, {"role": "assistant", "content": prefill}] for prefill in "abcw"]
    data = makers.write_jsonl(tmp_path / "p.jsonl", [{"prompt": chat, "answer": "🦉é数=7"} for chat in chats])
    shared = {"data_path": data, "tokenizer_path": model, "grader": "exact", "output_path": tmp_path / "out.jsonl"}

    def run(command, **settings):
        launch.command(command, **shared | settings)
        return makers.read_jsonl(shared["output_path"])

    return run


def test_collect_writes_what_the_local_policy_does_up_to_the_last_token_of_the_context(run, model, url):
    settings = {"num_roll_ins": 2, "num_roll_outs": 3, "max_length": 256}
    rows = run("collect", policy=url, **settings)
    assert [set(row["labels"]) for row in rows] == [{1}, {0}, {0}, {2}]
    assert rows == run("collect", policy=model, **settings)


def test_search_keeps_characters_that_span_blocks(run, value_model, url):
    rows = run("search", policy=url, model_path=value_model, num_blocks=4, block_size=3, max_length=32)
    assert [row["completions"] for row in rows[:3]] == [["🦉é数=7"] * 2, ["1"] * 2, ["<end>!"] * 2]
    assert [row["finished"] for row in rows] == [[True] * 2] * 3 + [[False] * 2]


def test_a_slot_shorter_than_max_length_is_named(run, url, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("collect", policy=url, max_length=512)
    assert "context of 256 tokens" in capsys.readouterr().err
