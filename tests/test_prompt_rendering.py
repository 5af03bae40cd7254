"""Everything in a row reaches the model, or the run stops before step 1 and names the row."""

import base64
import copy
import http.server
import io
import json
import tempfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chat_templates import BYTE_MODEL_OVERRIDES, create_byte_tokenizer, decode_prompts
from PIL import Image, ImageOps
from processes import start_mock_server
from tasks import encode_png
from tiny_models import IMAGE_ID, VOCABULARY, load_model, write_model
from tokenizers import normalizers
from training import run_training

import rlkit

SECOND_ROW = r"(?i)\b(row|line) 2\b"
EXIF_ORIENTATION = 0x0112
TOOL = {
    "type": "function",
    "function": {
        "name": "get_depth",
        "description": "Return the depth of a lake.",
        "parameters": {"type": "object", "properties": {"lake": {"type": "string", "description": "Its name."}}},
    },
}


def create_message(role, content):
    return {"role": role, "content": content}


def create_text_part(text):
    return {"type": "text", "text": text}


def create_tool_chat(**arguments):
    tool_call = {"type": "function", "function": {"name": "get_depth", "arguments": arguments}}
    return [QUESTION, {"role": "assistant", "tool_calls": [tool_call]}, create_message("tool", "1642 m")]


def apply_template(template_name, messages, **options):
    tokenizer = create_byte_tokenizer(template_name)
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


QUESTION = create_message("user", "Name a lake.")


@pytest.fixture
def render_rows(get_tiny_model, tmp_path):
    """Return a function that maps rows, or the `dataset_name` option, to the decoded prompts."""

    def render(rows=None, template_name="qwen3", **options):
        model_directory = get_tiny_model("qwen3", **BYTE_MODEL_OVERRIDES)
        arguments = {"train_dataset": rows, "processing_class": create_byte_tokenizer(template_name)}
        run = run_training(model_directory, tempfile.mkdtemp(dir=tmp_path), arguments, max_steps=0, **options)
        return decode_prompts(run)

    return render


@pytest.fixture
def load_image_prompts(get_tiny_model, tmp_path):
    def load(rows):
        arguments = {"train_dataset": rows}
        run = run_training(get_tiny_model("qwen2_vl"), tempfile.mkdtemp(dir=tmp_path), arguments, max_steps=0)
        return run.train_prompts

    return load


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(56, 84, 3), dtype=np.uint8)).save(tmp_path / "a.png")
    return tmp_path / "a.png"


# Messages


@pytest.mark.parametrize("template_name", ["qwen3", "qwen2_5", "llama3_1", "gemma3", "phi3", "smollm2"])
def test_text_parts_render_as_plain_text(render_rows, template_name):
    rows = [{"prompt": [create_message("user", [create_text_part("Name a lake.")])]}]
    assert render_rows(rows, template_name) == [apply_template(template_name, [QUESTION])]


def test_all_text_parts_are_rendered_in_order(render_rows):
    parts = [create_text_part("Name a lake."), create_text_part("Be brief.")]
    (text,) = render_rows([{"prompt": [create_message("user", parts)]}])
    assert text.index("Name a lake.") < text.index("Be brief.")


@pytest.mark.parametrize(
    "messages",
    [
        pytest.param([create_message("human", "Name a river.")], id="unknown role"),
        pytest.param([QUESTION, create_message("human", "Name a lake.")], id="unknown role with repeated text"),
        pytest.param([create_message("human", "user")], id="unknown role with text of the template"),
        pytest.param([{"from": "human", "value": "Name a river."}], id="ShareGPT keys"),
        pytest.param([create_message("user", None)], id="null content"),
        pytest.param([create_message("user", {"question": "Name a river."})], id="dict content"),
        pytest.param([create_message("user", [{"type": "audio", "audio": "a.wav"}])], id="audio part"),
        pytest.param([create_message("user", [{"type": "image"}, create_text_part("Hi")])], id="image part"),
        pytest.param([], id="no messages"),
    ],
)
def test_unrenderable_chat_is_refused_with_row_number(render_rows, messages):
    with pytest.raises(rlkit.RunError, match=SECOND_ROW):
        render_rows([{"prompt": [QUESTION]}, {"prompt": messages}])


def test_system_message_dropped_by_template_is_refused(render_rows):
    messages = [QUESTION, create_message("assistant", "Erie."), create_message("system", "Be brief."), QUESTION]
    assert "Be brief." not in apply_template("gptoss", messages)
    with pytest.raises(rlkit.RunError, match=SECOND_ROW):
        render_rows([{"prompt": [QUESTION]}, {"prompt": messages}], "gptoss")


@pytest.mark.parametrize("template_name", ["qwen3", "deepseek_r1_distill", "glm4moe", "llama3_1"])
def test_template_may_drop_earlier_reasoning_and_trim_whitespace(render_rows, template_name):
    answer = create_message("assistant", "<think>\nA deep one.\n</think>\n\nBaikal. ")
    messages = [QUESTION, answer, create_message("user", "  Another?\n")]
    assert render_rows([{"prompt": messages}], template_name) == [apply_template(template_name, messages)]


@pytest.mark.parametrize("template_name", ["qwen3", "qwen2_5", "llama3_1"])
def test_tool_call_without_content_is_rendered(render_rows, template_name):
    (text,) = render_rows([{"prompt": create_tool_chat(lake="Baikal")}], template_name)
    assert '{"lake": "Baikal"}' in text
    assert "1642 m" in text
    assert "None" not in text


def test_tool_output_that_template_escapes_is_accepted(render_rows):
    messages = [*create_tool_chat(lake="Baikal")[:2], create_message("tool", '{"depth": 1642}\nDone.')]
    assert render_rows([{"prompt": messages}], "llama3_1") == [apply_template("llama3_1", messages)]


@pytest.mark.parametrize("template_name, tools", [("smollm2", None), ("lfm2", [TOOL])])
def test_tool_call_dropped_by_template_is_refused(render_rows, template_name, tools):
    rows = [{"prompt": [QUESTION]}, {"prompt": create_tool_chat(lake="Baikal"), "tools": tools}]
    with pytest.raises(rlkit.RunError, match=SECOND_ROW):
        render_rows(rows, template_name)


@pytest.mark.parametrize("template_name", ["qwen3", "llama3_1"])
def test_tool_arguments_given_as_json_string_are_rendered(render_rows, template_name):
    messages = create_tool_chat()
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"lake": "Baikal"}'
    (text,) = render_rows([{"prompt": messages}], template_name)
    assert '{"lake": "Baikal"}' in text


def test_rendering_does_not_modify_rows(render_rows):
    rows = [{"prompt": [create_message("user", [create_text_part("Hi")])]}, {"prompt": create_tool_chat(lake="Erie")}]
    original_rows = copy.deepcopy(rows)
    render_rows(rows, system_prompt="Be brief.")
    assert rows == original_rows


def test_first_rendered_prompt_is_printed(render_rows, capsys):
    render_rows([{"prompt": [QUESTION]}, {"prompt": [create_message("user", "Name a river.")]}])
    output = capsys.readouterr().err
    assert "<|im_start|>user" in output
    assert "Name a lake." in output
    assert "Name a river." not in output


# Template arguments


@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL])], ids=["list", "JSON string"])
def test_tools_column_applies_to_its_row(render_rows, tools):
    rows = [{"prompt": [QUESTION], "tools": tools}, {"prompt": [QUESTION], "tools": None}]
    assert render_rows(rows) == [apply_template("qwen3", [QUESTION], tools=[TOOL]), apply_template("qwen3", [QUESTION])]


def test_tools_column_ignored_by_template_is_refused(render_rows):
    with pytest.raises(rlkit.RunError, match=SECOND_ROW):
        render_rows([{"prompt": [QUESTION]}, {"prompt": [QUESTION], "tools": [TOOL]}], "smollm2")


def test_chat_template_kwargs_column_overrides_option_for_its_row(render_rows):
    rows = [{"prompt": [QUESTION], "chat_template_kwargs": value} for value in ({"enable_thinking": True}, None)]
    expected = [apply_template("qwen3", [QUESTION], enable_thinking=value) for value in (True, False)]
    assert render_rows(rows, chat_template_kwargs={"enable_thinking": False}) == expected


def test_parquet_and_jsonl_render_identical_tool_calls(render_rows, tmp_path):
    other_tool = copy.deepcopy(TOOL)
    other_tool["function"]["parameters"]["properties"] = {"river": {"type": "string", "description": "Its name."}}
    rows = [
        {"prompt": create_tool_chat(lake="Baikal"), "tools": [TOOL]},
        {"prompt": create_tool_chat(river="Nile"), "tools": [other_tool]},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = [apply_template("qwen3", row["prompt"], tools=row["tools"]) for row in rows]
    assert render_rows(dataset_name=str(tmp_path / "a.jsonl")) == expected
    assert render_rows(dataset_name=str(tmp_path / "a.parquet")) == expected


# Final assistant messages


@pytest.mark.parametrize("template_name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_reasoning_prefill_renders_one_open_block(render_rows, template_name):
    (text,) = render_rows([{"prompt": [QUESTION, create_message("assistant", "<think>\nFirst")]}], template_name)
    assert text.endswith("<think>\nFirst")
    assert text.count("<think>") == 1
    assert "</think>" not in text


@pytest.mark.parametrize("template_name", ["qwen3", "llama3_1", "gemma3"])
def test_prefill_in_prompt_column_is_continued(render_rows, template_name):
    (text,) = render_rows([{"prompt": [QUESTION, create_message("assistant", "The lake is")]}], template_name)
    assert text.endswith("The lake is")


@pytest.mark.parametrize("column", ["messages", "dialog"])
def test_conversation_column_ending_in_answer_is_refused(render_rows, column):
    rows = [{column: [QUESTION]}, {column: [QUESTION, create_message("assistant", "Baikal.")]}]
    with pytest.raises(rlkit.RunError, match=SECOND_ROW + ".*assistant"):
        render_rows(rows, dataset_prompt_column=column)


@pytest.mark.parametrize("template_name", ["llama3_1", "gemma3"])
def test_final_reasoning_dropped_by_template_is_refused(render_rows, template_name):
    prefill = create_message("assistant", "The lake is") | {"reasoning_content": "A deep one."}
    with pytest.raises(rlkit.RunError, match=SECOND_ROW + ".*reasoning_content"):
        render_rows([{"prompt": [QUESTION]}, {"prompt": [QUESTION, prefill]}], template_name)


def test_final_tool_call_is_refused(render_rows):
    """A prefill is cut after the message's content, which would drop the call."""
    with pytest.raises(rlkit.RunError, match=SECOND_ROW):
        render_rows([{"prompt": [QUESTION]}, {"prompt": create_tool_chat(lake="Baikal")[:2], "tools": [TOOL]}])


# Images


def decode_pixels(data):
    return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def assert_image_is_between_words(prompt, image_path):
    image_index = prompt.ids.index(IMAGE_ID)
    assert prompt.ids.index(VOCABULARY.index("w1")) < image_index < prompt.ids.index(VOCABULARY.index("w2"))
    assert VOCABULARY.index("<unk>") not in prompt.ids
    assert [decode_pixels(data).tolist() for data in prompt.images] == [decode_pixels(image_path.read_bytes()).tolist()]


def test_inline_images_are_placed_at_their_position(load_image_prompts, image_path):
    data_url = "data:image/png;base64," + base64.b64encode(image_path.read_bytes()).decode()
    image_parts = [
        {"type": "image_url", "image_url": {"url": str(image_path)}},
        {"type": "image_url", "image_url": str(image_path)},
        {"type": "image_url", "image_url": {"url": data_url}},
        {"type": "image", "image": str(image_path)},
    ]
    contents = [[create_text_part("w1 "), part, create_text_part(" w2")] for part in image_parts]
    prompts = load_image_prompts([{"prompt": [create_message("user", content)]} for content in contents])
    assert len(prompts) == len(image_parts)
    for prompt in prompts:
        assert_image_is_between_words(prompt, image_path)


@pytest.mark.parametrize("prompt", ["w1 <image> w2", [create_message("user", "w1 <image> w2")]], ids=["text", "chat"])
def test_image_tag_is_replaced_by_image(load_image_prompts, image_path, prompt):
    (rendered,) = load_image_prompts([{"prompt": prompt, "images": [str(image_path)]}])
    assert_image_is_between_words(rendered, image_path)


def test_more_image_tags_than_images_are_refused(load_image_prompts, image_path):
    with pytest.raises(rlkit.RunError, match=SECOND_ROW):
        load_image_prompts([{"prompt": "w1"}, {"prompt": "<image> w1 <image>", "images": [str(image_path)]}])


def test_remote_image_url_is_refused_without_request(load_image_prompts):
    requested_paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

    with start_mock_server(Handler) as url, pytest.raises(rlkit.RunError, match=SECOND_ROW):
        part = {"type": "image_url", "image_url": {"url": f"{url}/a.png"}}
        load_image_prompts([{"prompt": "w1"}, {"prompt": [create_message("user", [part])]}])
    assert requested_paths == []


def record_pixel_values(model_directory, output_directory, image):
    """Return the pixels that the model's vision tower receives."""
    model = load_model(model_directory)
    inputs = []
    model.model.visual.patch_embed.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    arguments = {"model": model, "train_dataset": [{"prompt": "w1", "image": image}]}
    run_training(model_directory, output_directory, arguments, max_steps=1, prompts_per_step=1, max_completion_length=2)
    return inputs[-1]


def test_pil_image_with_exif_rotation_matches_its_file(get_tiny_model, tmp_path, image_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6  # rotate by 90 degrees clockwise
    Image.open(image_path).save(tmp_path / "rotated.png", exif=exif)
    upright_image = Image.open(image_path).transpose(Image.Transpose.ROTATE_270)
    expected = record_pixel_values(get_tiny_model("qwen2_vl"), tmp_path / "upright", encode_png(upright_image))
    for name, image in {"path": str(tmp_path / "rotated.png"), "pil": Image.open(tmp_path / "rotated.png")}.items():
        assert record_pixel_values(get_tiny_model("qwen2_vl"), tmp_path / name, image).equal(expected), name


def test_16_bit_image_is_scaled_to_8_bits(get_tiny_model, tmp_path):
    values = (np.arange(56 * 56) % 256).reshape(56, 56)
    Image.fromarray((257 * values).astype(np.uint16)).save(tmp_path / "16.png")
    expected = record_pixel_values(get_tiny_model("qwen2_vl"), tmp_path / "8", Image.fromarray(values.astype(np.uint8)))
    for name, image in {"path": str(tmp_path / "16.png"), "pil": Image.open(tmp_path / "16.png")}.items():
        assert record_pixel_values(get_tiny_model("qwen2_vl"), tmp_path / name, image).allclose(expected, atol=0.02)


# Tables and prompt lengths


@pytest.mark.parametrize(
    "file_name, text, line_number",
    [
        ("a.tsv", 'prompt\tanswer\nA lake?\t1\n"Unclosed\t2\nA river?\t3\nA pipe of 5"\t4\n', 3),
        ("a.tsv", 'prompt\tanswer\nA lake?\t1\n"Unclosed\t2\nA river?\t3\n', 3),
        ("a.csv", "prompt,answer\nA lake?,1\nA river?,2\nTotal,3\n", 4),
        ("a.csv", "prompt;answer\r\nA lake?;1\r\nA river?;2\r\nTOTAL;3\r\n;\r\n", 4),
    ],
    ids=["quote closed by later row", "quote never closed", "total row", "total row before empty row"],
)
def test_malformed_table_is_refused_with_line_number(render_rows, tmp_path, file_name, text, line_number):
    (tmp_path / file_name).write_bytes(text.encode())
    with pytest.raises(rlkit.RunError, match=rf"(?i)lines? {line_number}\b"):
        render_rows(dataset_name=str(tmp_path / file_name))


def test_multiline_cell_and_prompt_starting_with_total_are_kept(render_rows, tmp_path):
    (tmp_path / "a.csv").write_text('prompt,answer\n"Two\n""lines""",1\nTotal of 1 and 2?,3\n')
    assert render_rows(dataset_name=str(tmp_path / "a.csv")) == ['Two\n"lines"', "Total of 1 and 2?"]


def test_prompt_of_zero_tokens_is_refused_with_row_number(get_tiny_model, tmp_path):
    tokenizer = create_byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("\u200b", "")
    arguments = {"train_dataset": [{"prompt": "A lake?"}, {"prompt": "\u200b"}], "processing_class": tokenizer}
    with pytest.raises(rlkit.RunError, match=SECOND_ROW):
        run_training(get_tiny_model("qwen3", **BYTE_MODEL_OVERRIDES), tmp_path, arguments)


def test_yarn_scaling_keeps_long_prompts(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    model_directory = write_model("qwen3", tmp_path / "model", max_position_embeddings=64, rope_parameters=rope)
    arguments = {"train_dataset": [{"prompt": "w1 " * count} for count in (5, 200, 300)]}
    run = run_training(model_directory, tmp_path / "run", arguments, vllm_max_model_length=256, max_steps=1)
    assert [len(prompt.ids) for prompt in run.train_prompts] == [6, 201]
