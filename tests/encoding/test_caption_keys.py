"""A caption's key in the cache, and the kind of pass that it may share."""

import pytest
import tiny

from dpclip.encoding.pairs import CaptionKeys


@pytest.mark.parametrize("family", ["clip", "siglip", "siglip2", "naflex", "chinese", "altclip"])
def test_captions_learnt_together_have_the_keys_and_kinds_that_they_have_alone(tmp_path, family):
    encoder = tiny.load(tiny.save_model(family, tmp_path / "m", max_position_embeddings=140))
    captions = ["", "red", "dog", *(" ".join(["red"] * words) for words in (29, 30, 31, 32, 127, 128, 200))]
    together = CaptionKeys(encoder)
    together.learn(captions)
    alone = [encoder.text_inputs([caption], to_bucket=True) for caption in captions]
    assert [together[caption] for caption in captions] == [CaptionKeys(encoder)[caption] for caption in captions]
    assert [together[caption][1] for caption in captions] == list(map(encoder.text_kind, alone))
    assert len({key for key, _ in together.values()}) == len({str([x.tolist() for x in one.values()]) for one in alone})
