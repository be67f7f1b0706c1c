"""What counts as a secret in text, and what must not."""

import pytest

from expkit import redaction

RANDOM = "a1B2c3D4e5F6g7H8i9J0"


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("http://ann:pw@host:80/a@b", "http://ann:***@host:80/a@b"),
        ("postgresql+psycopg2://ann:p@ss:w0rd@db/runs", "postgresql+psycopg2://ann:***@db/runs"),
        ("s3://AKID:ab/cd+ef@bucket/x", "s3://AKID:***@bucket/x"),
        ("redis://:pw@host", "redis://:***@host"),
        (f"https://ghp_{RANDOM}@host/x.git", "https://***@host/x.git"),
        ("https://t0k:x-oauth-basic@host/x", "https://***:***@host/x"),
        ("simplecache::ftp://ann:pw@host/x", "simplecache::ftp://ann:***@host/x"),
        (
            "https://b/x?versionId=3&X-Amz-Date=20300101&X-Amz-Credential=AK%2Fx&X-Amz-Signature=ab12",
            "https://b/x?versionId=3&X-Amz-Date=***&X-Amz-Credential=***&X-Amz-Signature=***",
        ),
        ("https://b/x?sv=2022&se=2030&sig=%2Fab%3D&snapshot=4", "https://b/x?sv=***&se=***&sig=***&snapshot=4"),
        (f"https://b/x?id=7&key={RANDOM}", "https://b/x?id=7&key=***"),
        ("https://b/x?access_token=abc#part", "https://b/x?access_token=***"),
        ("export HF_TOKEN=hf_abc; cd /x", "export HF_TOKEN=***; cd /x"),
        ("Server=db;Password=abc;AccountKey=x==", "Server=db;Password=***;AccountKey=***"),
        ("--gin_bindings=dataset.x.api_key='a b'", "--gin_bindings=dataset.x.api_key='***'"),
        ('+def f(token: str = "hf_1", n=2):', '+def f(token: str = "***", n=2):'),
        ("-PASSWORD = 'it\\'s'", "-PASSWORD = '***'"),
        ("{'secret': 'abc', 'region': 'eu'}", "{'secret': '***', 'region': 'eu'}"),
        ("Authorization: Bearer eyJ0.abc-123", "Authorization: Bearer ***"),
    ],
)
def test_a_secret_is_hidden_and_what_names_the_data_stays(text, hidden):
    assert redaction.hide_parts(text) == redaction.hide_parts(hidden) == hidden
    assert redaction.secret_parts(hidden), "A stored config must still show that it lacks something."


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/a@b",
        "http://[::1]:80/a@b",
        "ssh://git@host/x",
        "abfs://container@account.example/x",
        "https://host/x?id=7&se=1&expires=2",
        "docker://ubuntu:22.04@sha256:abc",
        "/data/token=a1/part-0",
        "export HF_TOKEN=$(cat ~/.token) WANDB_API_KEY=$KEY",
        "pad_token = '<pad>'; mask_token='[MASK]'; token='word'; eos_token='.'; label_key='y_train'; max_tokens=512",
        "s3_key='data/2024/a1b2c3d4e5f6a7b8c9d0.bin', cache_key='a1b2c3d4e5f6a7b8c9d0', credentials='me.json'",
        "token = tokens[0]; x.password = %PASSWORD; monkey='a1b2c3d4e5f6a7b8c9d0'",
    ],
)
def test_ordinary_text_stays(text):
    assert redaction.hide_parts(text) == text


def test_a_command_line_hides_the_word_after_a_flag_and_what_was_remembered():
    redaction.remember("open-sesame", "PHRASE_OF_THIS_TEST")
    words = ["go", "--api-key", "abc", "--note=say open-sesame", "PHRASE_OF_THIS_TEST='old'", "--lr", "0.1"]
    assert redaction.redact_command(words) == [
        *("go", "--api-key", "***", "--note=say ***", "PHRASE_OF_THIS_TEST='***'", "--lr", "0.1")
    ]
