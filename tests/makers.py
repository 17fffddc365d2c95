"""Tiny models and data for the tests, and plain implementations to compare with. None of it uses verifier."""

import json

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

SPECIAL = ["<s>", "<user>", "<assistant>", "<system>", "<tool>", "<end>"]
BOS, USER, ASSISTANT, SYSTEM, TOOL, END = range(6)
VOCABULARY = 264
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}


def tokenizer(template=TEMPLATE, special=SPECIAL, split=False):
    vocabulary = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), ".Ċ"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, merges=[(".", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=special[0],
        eos_token=special[-1],
        pad_token=special[-1],
        chat_template=template,
    )


def config(family="qwen2", **changes):
    shape = SHAPE | {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "initializer_range": 0.1, "head_dim": 8}
    return transformers.AutoConfig.for_model(family, **shape | {"bos_token_id": BOS, "eos_token_id": END} | changes)


def save_lm(folder, family="qwen2", seed=0, **changes):
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config(family, **changes)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


class PaperModel(transformers.Qwen2PreTrainedModel):
    """The paper's architecture, on plain transformers."""

    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.Qwen2Model(config)
        width = config.hidden_size
        self.score = nn.Sequential(
            nn.Linear(width, width, False), nn.ReLU(), nn.Linear(width, config.num_labels, False)
        )
        self.post_init()

    @classmethod
    def random(cls, num_labels=3, **changes):
        torch.manual_seed(1)
        return cls(config(num_labels=num_labels, **changes)).eval()


def plain_logits(model, ids):
    """One sequence, alone."""
    return model.score(model.model(torch.as_tensor(ids, dtype=torch.long)[None]).last_hidden_state[0])


def plain_values(model, roll_in, roll_out):
    logits = plain_logits(model, [*roll_in, *roll_out])[len(roll_in) :].detach()
    return (logits.softmax(-1)[:, 1] if logits.shape[1] > 1 else logits[:, 0].sigmoid()).numpy()


def padded_loss(model, roll_outs):
    """The paper's loss over (roll-in, roll-out, label) triples, as one padded batch."""
    ids = nn.utils.rnn.pad_sequence([torch.tensor([*a, *b]) for a, b, _ in roll_outs], batch_first=True)
    starts, stops, labels = torch.tensor([[len(a), len(a) + len(b), y] for a, b, y in roll_outs]).T[..., None]
    position = torch.arange(ids.shape[1])
    logits = model.score(model.model(ids, attention_mask=position < stops).last_hidden_state)
    labels = labels.expand(ids.shape)
    if logits.shape[-1] == 1:
        losses = F.binary_cross_entropy_with_logits(logits[..., 0], (labels % 2).float(), reduction="none")
    else:
        losses = F.cross_entropy(logits.transpose(1, 2), labels.long(), reduction="none")
    mask = (starts <= position) & (position < stops)
    return ((losses * mask).sum(1) / mask.sum(1)).mean()


def random_sequences(rng, count, longest):
    """Each grows from a random cut of an earlier one, so there are forks, duplicates and prefixes."""
    sequences = [rng.integers(6, 10, rng.integers(1, longest)).tolist()]
    while len(sequences) < count:
        parent = sequences[rng.integers(len(sequences))]
        cut = rng.choice([0, len(parent), rng.integers(len(parent) + 1)])
        if child := parent[:cut] + rng.integers(6, 10, rng.choice([0, 2, rng.integers(longest)])).tolist():
            sequences.append(child)
    return sequences


def token_rows(seed, problems, longest=20):
    rng = np.random.default_rng(seed)
    rows = []
    for problem in range(problems):
        sequences = [[10 + problem % 250, *s] for s in random_sequences(rng, rng.integers(2, 7), longest)]
        cuts = [rng.integers(1, len(s)) for s in sequences]
        rows.append(
            {
                "roll_in_ids": [s[:cut] for s, cut in zip(sequences, cuts, strict=True)],
                "roll_outs_ids": [s[cut:] for s, cut in zip(sequences, cuts, strict=True)],
                "labels": rng.integers(3, size=len(sequences)).tolist(),
            }
        )
    return rows


def triples(rows):
    return [t for row in rows for t in zip(row["roll_in_ids"], row["roll_outs_ids"], row["labels"], strict=True)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    def refuse(constant):
        raise AssertionError(f"{constant} in {path}")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().split("\n") if line]


def relative_error(actual, expected):
    actual, expected = (torch.cat([x[name].flatten() for name in expected]) for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm())
