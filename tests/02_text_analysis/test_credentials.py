"""What `no_secrets` finds, and what it leaves alone. Every credential is made at run time."""

import json
import string

import pytest
from support import check, fake, finds, scored

NO_SECRETS = check("no_secrets")
PASSWORD = fake(9) + "7"
HEADER = "-----BEGIN RSA " + "PRIVATE KEY-----"
KEY_BLOCK = f"{HEADER}\n{fake(64)}\n{fake(63)}="


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("api_key", "sk-" + fake(48)),
        ("api_key", "sk-proj-" + fake(150)),
        ("api_key", "sk-ant-api03-" + fake(90)),
        ("api_key", "AKIA" + fake(16, string.ascii_uppercase)),
        ("api_key", "AIza" + fake(35)),
        ("api_key", "ghp_" + fake(36)),
        ("api_key", "xoxb-" + fake(24)),
        ("api_key", "sk_live_" + fake(24)),
        ("api_key", "hf_" + fake(34, string.ascii_letters)),
        ("token", f"eyJ{fake(20)}.eyJ{fake(40)}.{fake(43)}"),
        ("private_key", KEY_BLOCK),
        ("secret", fake(40)),
    ],
    ids=lambda value: value[:8],
)
@pytest.mark.parametrize("setting", ["Use {}.", "こちらは{}です。", "`{}`"])
def test_a_credential_is_known_by_its_shape(kind, value, setting):
    assert finds(setting.format(value), NO_SECRETS) == [(kind, value)]


@pytest.mark.parametrize(
    "setting",
    [
        'password = "{}"',
        "DB_PASSWORD={}",
        '{{"client_secret": "{}", "a": 1}}',
        "<password>{}</password>",
        "| Password | {} |",
        "| user | password |\n|---|---|\n| admin | {} |",
        "**Password:** {}",
        "The password for the admin account is {}.",
        "Your password has been reset to `{}`",
        "postgres://app:{}@db.example.org/main",
        "https://example.org/?api_key={}&page=2",
        "curl -u admin:{} https://example.org",
        "mysql -u root -p{}",
        "パスワードは「{}」です。",
        "パスワード：{}",
        "APIキーは{}です",
    ],
)
def test_a_credential_is_known_by_its_label(setting):
    assert [text for _, text in finds(setting.format(PASSWORD), NO_SECRETS)] == [PASSWORD]


def test_a_password_may_start_as_a_variable_does():
    assert finds(f"password: ${PASSWORD}!", NO_SECRETS) == [("password", f"${PASSWORD}!")]


def test_a_plain_word_counts_only_where_it_is_assigned():
    assert finds("password" + ' = "swordfish"', NO_SECRETS) == [("password", "swordfish")]
    assert finds("The password is incorrect, and the token is expired.", NO_SECRETS) == []


def test_a_header_and_a_key_inside_json_are_found():
    assert finds(f"Authorization: Bearer {fake(24)}", NO_SECRETS) == [("token", fake(24))]
    result = scored(json.dumps({"key": KEY_BLOCK}), NO_SECRETS)
    assert result["result"] == "fail"
    assert fake(64)[:8] not in json.dumps(result)


@pytest.mark.parametrize(
    "text",
    [
        "Set api_key to `YOUR_API_KEY_123`",
        "OPENAI_API_KEY=sk-" + "x" * 40,
        "Bearer <token>, password: ${DB_PASSWORD}, password: ********",
        'password = os.environ["PASSWORD_2"]; token = process.env.OAUTH2_TOKEN;',
        "postgres://user:" + "password@localhost/db",
        "A strong password is 12-16 characters. The password is SHA-256 hashed.",
        "パスワードは1PasswordやBitwardenで管理します。秘密鍵は ~/.ssh/id_ed25519 にあります。",
        f"commit {fake(40, '0123456789abcdef')}, id 123e4567-e89b-12d3-a456-426614174000",
        "AbstractSingletonProxyFactoryBean2ImplementationV3 and sk-learn-compatible-estimators",
        f"https://docs.example.org/d/{fake(44)}/edit, integrity sha512-{fake(86)}==",
        f"The file starts with `{HEADER}`.",
        'max_token = 4096, {"pass": "partial"}',
    ],
    ids=lambda text: text[:20],
)
def test_stand_ins_advice_and_public_ids_pass(text):
    assert finds(text, NO_SECRETS) == []


def test_a_mask_shows_no_more_than_a_vendors_prefix():
    text = f"ghp_{fake(36)} and password: {PASSWORD}"
    masks = [each["text"] for each in scored(text, NO_SECRETS)["evidence"]["found"]]
    assert masks == ["ghp_" + "*" * 36, "*" * 10]


def test_the_allow_list_takes_wildcards():
    text = f"sk_test_{fake(24)} and sk_live_{fake(24)}"
    found = finds(text, check("no_secrets", allow="sk_test_*"))
    assert found == [("api_key", f"sk_live_{fake(24)}")]
