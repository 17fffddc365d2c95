import pytest

from tests import agent


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    return agent.save_model(tmp_path_factory.mktemp("agent_model"))


@pytest.fixture(scope="session")
def instructed_model(tmp_path_factory):
    """The same weights, from a run that had a system prompt."""
    folder = agent.save_model(tmp_path_factory.mktemp("instructed_model"))
    (folder / "prompt_format.json").write_text('{"system_prompt": "Be brief."}')
    return folder
