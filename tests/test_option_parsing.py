"""Options mean what was typed, and secrets stay private."""

import importlib.machinery
import socket
import sys
from unittest import mock

import pytest
import requests
from processes import format_flags
from training import get_options, get_server_options, read_directory, run_training

import rlkit

SECRET = "secret-value-for-tests"
PUBLIC_ADDRESS = "93.184.216.34"  # only ever returned by the mocked resolver


@pytest.fixture
def parse_yaml(tmp_path):
    def parse(text, *flags):
        (tmp_path / "config.yaml").write_text(text)
        return rlkit.parse_args(["--config", str(tmp_path / "config.yaml"), *flags])

    return parse


def parse_option_or_error(flags, name):
    """Return the option's value, or "error" if the error names the option."""
    try:
        return getattr(rlkit.parse_args(flags), name)
    except rlkit.RunError as error:
        assert name in str(error)
        return "error"


# Values


@pytest.mark.parametrize("text, expected", [("no", False), ("off", False), ("False", False), ("yes", True)])
def test_nested_boolean_is_parsed_like_top_level_boolean(parse_yaml, text, expected):
    config = parse_yaml(f"use_peft: {text}\nchat_template_kwargs: {{enable_thinking: {text}}}")
    assert config.use_peft is expected
    assert config.chat_template_kwargs["enable_thinking"] is expected
    config = rlkit.parse_args(["--vllm_engine_kwargs", f"{{a: {{b: {text}}}}}"])
    assert config.vllm_engine_kwargs["a"]["b"] is expected


def test_nested_strings_and_numbers_keep_their_types(parse_yaml):
    config = parse_yaml("chat_template_kwargs: {language: 'no', n: 3, scale: 1e-3, effort: low, time: 12:30}")
    assert config.chat_template_kwargs == {"language": "no", "n": 3, "scale": 0.001, "effort": "low", "time": "12:30"}


def test_text_options_keep_their_text(parse_yaml):
    config = parse_yaml("run_name: 007\nsystem_prompt: no\neval_strategy: no\nstop: [no, 1.0]")
    assert [config.run_name, config.system_prompt, config.eval_strategy] == ["007", "no", "no"]
    assert config.stop == ["no", "1.0"]


def test_saved_config_parses_to_same_values(model_directory, tmp_path):
    options = {"chat_template_kwargs": {"language": "no", "mode": "on", "thinking": False}, "stop": ["[END]", "null"]}
    run_training(model_directory, tmp_path, max_steps=0, **options)
    config = rlkit.parse_args(["--config", str(tmp_path / "config.yaml")])
    assert {name: getattr(config, name) for name in options} == options


@pytest.mark.parametrize("text", ["{enable_thinking:false}", "{enable_thinking=false}", '{"enable_thinking":false}'])
def test_mapping_without_space_gives_intended_value_or_error(text):
    value = parse_option_or_error(["--chat_template_kwargs", text], "chat_template_kwargs")
    assert value in ({"enable_thinking": False}, "error")


@pytest.mark.parametrize("text", ["[END]", "[/INST]"])
def test_bracketed_stop_string_keeps_brackets_or_is_refused(text):
    assert parse_option_or_error(["--stop", text], "stop") in ([text], "error")


def test_json_list_flag_is_parsed_as_list():
    assert rlkit.parse_args(["--stop", '["a", "\\n"]']).stop == ["a", "\n"]
    assert rlkit.parse_args(["--reward_weights", "[1, 0.5]"]).reward_weights == [1, 0.5]


def test_repeated_list_flag_accumulates_and_replaces_file_value(parse_yaml):
    flags = [
        "--reward_funcs",
        "a:f",
        "--reward-funcs",
        "b:g",
        "c:h",
        "--reward_weights",
        "1",
        "--reward_weights=-2",
        "--reward_weights",
        "3",
    ]
    config = parse_yaml("reward_funcs: d:i", *flags)
    assert config.reward_funcs == ["a:f", "b:g", "c:h"]
    assert config.reward_weights == [1, -2, 3]


def test_repeated_mapping_flag_merges_or_is_refused():
    flags = ["--chat_template_kwargs", "{a: 1}", "--chat_template_kwargs", "{b: 2}"]
    assert parse_option_or_error(flags, "chat_template_kwargs") in ({"a": 1, "b": 2}, "error")


@pytest.mark.parametrize("name", ["system_prompt", "output_dir", "run_name", "learning_rate", "max_steps"])
def test_non_boolean_flag_without_value_is_refused(name):
    assert parse_option_or_error([f"--{name}", "--use_peft"], name) == "error"


@pytest.mark.parametrize("name", ["use_peft", "bf16", "resume_from_checkpoint"])
def test_boolean_flag_without_value_is_true(name):
    assert getattr(rlkit.parse_args([f"--{name}", "--output_dir", "run"]), name) is True


def test_yaml_merge_key_is_applied(parse_yaml):
    config = parse_yaml("<<: {seed: 1, run_name: 007}\nseed: 2\nchat_template_kwargs: {<<: {a: no}, b: 1}")
    assert [config.seed, config.run_name] == [2, "007"]
    assert config.chat_template_kwargs == {"a": False, "b": 1}


def test_duplicate_yaml_key_is_refused(parse_yaml):
    with pytest.raises(rlkit.RunError, match="seed"):
        parse_yaml("seed: 1\nseed: 2")


# Secrets


@pytest.fixture
def mock_wandb(monkeypatch):
    module = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


@pytest.mark.parametrize(
    "create_kwargs",
    [lambda secret: {"hf_token": secret}, lambda secret: {"model_loader_extra_config": {"api_key": secret}}],
    ids=["top level", "nested"],
)
def test_secret_reaches_no_destination(model_directory, tmp_path, capsys, mock_wandb, create_kwargs):
    options = {"report_to": "wandb", "save_strategy": "steps"}
    for step in (1, 2):  # the second run resumes with a changed secret
        options["vllm_engine_kwargs"] = create_kwargs(f"{SECRET}-{step}") | {"max_num_batched_tokens": 4321}
        run_training(model_directory, tmp_path, max_steps=step, resume_from_checkpoint=step > 1, **options)
    assert "4321" in str(mock_wandb.init.call_args)
    assert SECRET not in str(mock_wandb.mock_calls)
    assert SECRET not in str(capsys.readouterr())
    assert [path for path, data in read_directory(tmp_path).items() if SECRET.encode() in data] == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--vllm_engine_kwargs", f"{{hf_token: {SECRET}"],
        ["--vllm_engine_kwargs", f"{{hf_token:{SECRET}}}"],
        ["--vllm_engine_kwargs", f"{{hf_token: {SECRET}}}", "--lora_r", "4"],
        ["--vllm_mode", "server", "--vllm_server_base_url", f"http://user:{SECRET}@127.0.0.1"],
    ],
    ids=["invalid YAML", "missing space", "conflicting options", "password in URL"],
)
def test_option_error_does_not_quote_secret(flags):
    with pytest.raises(rlkit.RunError) as error:
        rlkit.parse_args(flags)
    assert SECRET not in str(error.value)


class RequestAttempted(BaseException):
    """Raised by the mocked session instead of opening a connection."""


@pytest.fixture
def connect_to_mocked_host(model_directory, tmp_path, monkeypatch):
    def connect(scheme, addresses, **options):
        records = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 0)) for address in addresses]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: records)
        monkeypatch.setattr(requests.Session, "send", mock.Mock(side_effect=RequestAttempted))
        monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was attempted"))
        run_training(model_directory, tmp_path, **get_server_options(f"{scheme}://server.invalid"), **options)

    return connect


@pytest.mark.parametrize("addresses", [[PUBLIC_ADDRESS], ["127.0.0.1", PUBLIC_ADDRESS]])
def test_api_key_is_not_sent_over_http_to_public_address(connect_to_mocked_host, addresses):
    with pytest.raises(rlkit.RunError, match="vllm_server_allow_http"):
        connect_to_mocked_host("http", addresses)


@pytest.mark.parametrize(
    "scheme, address, options",
    [
        ("http", PUBLIC_ADDRESS, {"vllm_server_allow_http": True}),
        ("https", PUBLIC_ADDRESS, {}),
        ("http", "127.0.0.1", {}),
    ],
)
def test_api_key_is_sent_with_option_tls_or_private_address(connect_to_mocked_host, scheme, address, options):
    with pytest.raises(RequestAttempted):
        connect_to_mocked_host(scheme, [address], **options)


# Terminal output


@pytest.mark.parametrize("control_sequence", ["\x1b[2J", "\x1b]0;title\x07", "\x9b2J"])
def test_reward_exception_is_printed_without_control_characters(
    model_directory, tmp_path, monkeypatch, capsys, control_sequence
):
    def fail(completions):
        raise ValueError(f"invalid answer {control_sequence}") from KeyError(control_sequence)

    monkeypatch.setattr(sys, "argv", ["rlkit", *format_flags(get_options(model_directory, tmp_path))])
    with pytest.raises(SystemExit) as error:
        rlkit.main(reward_funcs=[fail])
    output = f"{capsys.readouterr().err}{error.value.code}"
    assert "invalid answer" in output
    assert control_sequence not in output


def test_first_prompt_is_printed_without_control_characters(model_directory, tmp_path, capsys):
    run_training(model_directory, tmp_path, {"train_dataset": [{"prompt": "w1 \x1b[2J"}]}, max_steps=0)
    output = capsys.readouterr().err
    assert "w1" in output
    assert "\x1b[2J" not in output
