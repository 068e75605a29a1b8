"""Settings in a YAML file."""

import pytest
from releases import refusal

from dpclip import DPConfig
from dpclip.config.file import read_settings


def test_yaml_text_stays_text(tmp_path):
    text = "caption_column: no\nlabels: [007, NA, 'null']\nsplit: 'null'\nfreeze: null\neval_public: yes\n"
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8-sig")
    config = DPConfig(**read_settings(tmp_path / "a.yaml", DPConfig))
    assert config == DPConfig(caption_column="no", labels=["007", "NA", "null"], split="null", eval_public=True)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("epsilom: 8", "Did you mean epsilon?"),
        ("epsilon: 1\nepsilon: 8", "line 2: epsilon is set twice"),
        ("epsilon: 0,5", "must be a number, but is '0,5'"),
        ("steps: 2.5", "whole number"),
        ("eval_public: maybe", "true or false"),
        ("- epsilon", "setting: value"),
        ("epsilon: [", "not valid YAML"),
        ("format_version: 2", "Upgrade"),
    ],
)
def test_a_bad_config_file_is_refused(cli, tmp_path, text, phrase):
    (tmp_path / "a.yaml").write_text(text)
    assert phrase in refusal(cli("train", "--config", tmp_path / "a.yaml"))
