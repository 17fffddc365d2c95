"""From what the user typed to a policy, and to the prompt format that goes with it."""

import re
from contextlib import closing, suppress
from dataclasses import replace
from typing import TypeVar

import torch
from transformers import AutoConfig

from verifier.data.render.prompt_format import PromptFormat
from verifier.generation.config import GenerationConfig
from verifier.generation.policies.base import Policy
from verifier.generation.policies.llama_cpp import LlamaCppPolicy, slot_context
from verifier.generation.policies.local import LocalPolicy
from verifier.generation.policies.server import Server, ServerPolicy, check_tokenizer
from verifier.models.io.folders import find_model
from verifier.models.io.formats import require_format
from verifier.runtime.console import log
from verifier.runtime.errors import UserError

Config = TypeVar("Config", bound=GenerationConfig)


def policy_format(config: GenerationConfig, system_prompt: str | None) -> PromptFormat:
    name = config.tokenizer_path or config.policy
    if _is_url(name):
        server = Server(name, config)
        server.http.close()
        name = server.model
    try:
        return require_format(name, replace(config, tokenizer_path=None), system_prompt)
    except UserError as error:
        raise UserError(f"{error}. Name the policy's tokenizer with --tokenizer-path") from error


def within_context(config: Config) -> Config:
    """With the default --max-length lowered to a local policy's context, past which it would write nonsense."""
    if _is_url(config.policy) or config.max_length != GenerationConfig.max_length:
        return config
    with suppress(OSError, ValueError):  # Loading the model says what is wrong with its folder.
        settings = AutoConfig.from_pretrained(find_model(config.policy, weights=False), trust_remote_code=False)
        context = getattr(settings.get_text_config(), "max_position_embeddings", None)
        if context and context < config.max_length:
            log.info(f"{config.policy} has a context of {context:,} tokens, which is taken as --max-length")
            return replace(config, max_length=context)
    return config


def open_policy(
    name: str, prompt_format: PromptFormat, config: GenerationConfig, device: torch.device
) -> closing[Policy]:
    if _is_url(name):
        server = Server(name, config)
        check_tokenizer(server, prompt_format)  # This also waits for a server that is still starting.
        kind = LlamaCppPolicy if slot_context(server) else ServerPolicy
        return closing(kind(server, prompt_format, config))
    folder = find_model(name)
    saved = PromptFormat.load(folder)
    if saved and saved.vocabulary_fingerprint != prompt_format.vocabulary_fingerprint:
        raise UserError(f"{name} has another tokenizer than the other models here, and they must share token ids")
    return closing(LocalPolicy(folder, prompt_format, config, device))


def _is_url(name: str) -> bool:
    """Or an attempt at one, which a message about a missing model would print with its password."""
    return bool(re.search(r"://|:.*@", name))
