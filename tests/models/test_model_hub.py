"""The stand-in for the Hub works whichever tests ran before it, and leaves nothing behind."""

import pytest
from huggingface_hub import HfApi, constants
from model_hub import USER, standing_in


def test_a_client_made_earlier_follows_each_stand_in(tmp_path):
    client = HfApi()
    for _ in range(2):
        with pytest.MonkeyPatch.context() as patch, standing_in(patch, tmp_path) as hub:
            assert client.whoami()["name"] == USER and hub.calls == ["whoami"]
    assert client.endpoint == constants.ENDPOINT


def test_no_client_keeps_a_stand_in_that_has_closed(tmp_path):
    with pytest.MonkeyPatch.context() as patch, standing_in(patch, tmp_path) as hub:
        client = HfApi()
        assert client.endpoint == hub.endpoint
    assert client.endpoint == constants.ENDPOINT != hub.endpoint


def test_a_client_given_another_endpoint_keeps_it(tmp_path):
    with pytest.MonkeyPatch.context() as patch, standing_in(patch, tmp_path) as hub:
        assert HfApi(endpoint=f"{hub.endpoint}/mirror").endpoint == f"{hub.endpoint}/mirror"
