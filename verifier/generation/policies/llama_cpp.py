"""A policy behind llama.cpp's server, through its own `/completion`: its OpenAI route returns no ids."""

import json

from verifier.generation.policies.base import Request
from verifier.generation.policies.server import Server, ServerPolicy
from verifier.runtime.errors import RunError

_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
"""It parses even a plain completion as a chat message, and by default answers 500 to one that starts mid-character."""


def slot_context(server: Server) -> int | None:
    """The context that llama.cpp gives each request. None for any other server."""
    return server.describe("props", model=server.model).get("default_generation_settings", {}).get("n_ctx")


class LlamaCppPolicy(ServerPolicy):
    def _context(self) -> int | None:
        return slot_context(self._server)

    def _negotiate(self) -> None:
        stops = [self._format.decode([token]) for token in self._stops]
        self._fields |= {
            "model": self._server.model,
            "return_tokens": True,
            "chat_parser": _NO_PARSER,
            "samplers": ["temperature", "top_p"],  # By default it has more, and applies the temperature last.
            "stop": stops,
            "preserved_tokens": stops,  # It stops at text only, and a special token otherwise has none.
        }

    def _sample(self, request: Request, seed: int) -> tuple[list[int], bool, int]:
        ids: list[int] = []
        while True:
            body = {"prompt": request.ids + ids, "n_predict": request.max_tokens - len(ids), "seed": seed + len(ids)}
            answer = self._server.call("completion", body | self._fields)
            if not answer.get("tokens"):
                raise RunError(f"the policy server at {self._server.url} returned no token ids: upgrade llama.cpp")
            ids += answer["tokens"]
            # Ordinary tokens that spell a stop token's text halt the server, and are no end of the turn.
            spelled = answer["stop_type"] == "word" and ids[-1] not in self._stops
            if not spelled or len(ids) >= request.max_tokens:
                return ids, answer["stop_type"] == "eos", len(ids)
