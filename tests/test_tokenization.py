"""From dataset rows to token ids, and the order of prompts."""

import datasets
import internals
import pytest
import transformers
from tasks import create_image_rows, create_rows, encode_png
from tiny_models import BOS_ID, EOS_ID, IMAGE_ID, create_tokenizer
from tokenizers.processors import TemplateProcessing
from training import read_completions, run_training

import rlkit


def test_datasets_dataset_is_accepted(model_directory, tmp_path):
    run = run_training(model_directory, tmp_path, {"train_dataset": datasets.Dataset.from_list([{"prompt": "w1"}])})
    assert run.train_prompts[0].ids == [BOS_ID, 12]


def test_prompts_have_one_bos_token_and_long_prompts_are_dropped(model_directory, tmp_path, capsys):
    prompts = ["w1 w2", "<bos> w1 w2", [{"role": "user", "content": "w1 w2"}], "w1 " * 30]
    rows = [{"prompt": prompt} for prompt in prompts]
    run = run_training(model_directory, tmp_path, {"train_dataset": rows}, vllm_max_model_length=20)
    expected_ids = [[BOS_ID, 12, 13], [BOS_ID, 12, 13], [BOS_ID, 9, 12, 13, EOS_ID, 10]]
    assert [prompt.ids for prompt in run.train_prompts] == expected_ids
    assert "Dropped 1 of 4 prompts" in capsys.readouterr().err


@pytest.mark.parametrize("template, prefix", [("$A", []), ("<bos> $A <eos>", [BOS_ID]), ("<eos> $A", [EOS_ID])])
def test_plain_text_gets_the_tokenizer_prefix_but_not_its_suffix(template, prefix):
    tokenizer = create_tokenizer()
    special_tokens = [("<bos>", BOS_ID), ("<eos>", EOS_ID)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=special_tokens)
    ids = internals.encode_texts(tokenizer, ["", "<bos> w1", "w1 w2", "w1 <eos>", "w1"], [True] * 4 + [False])
    assert ids == [prefix, [BOS_ID, 12], [*prefix, 12, 13], [*prefix, 12, EOS_ID], [12]]


def test_plain_text_gets_the_prefix_of_a_python_tokenizer():
    class AsciiTokenizer(transformers.PythonBackend):
        vocab_size = 128

        def get_vocab(self):
            return {chr(code_point): code_point for code_point in range(128)}

        def _tokenize(self, text):
            return list(text)

        def _convert_token_to_id(self, token):
            return ord(token)

        def build_inputs_with_special_tokens(self, ids, pair_ids=None):
            return [2, *ids]

    assert internals.encode_texts(AsciiTokenizer(), ["ab", "c"], [True, False]) == [[2, 97, 98], [99]]


def test_batched_tokenization_matches_single_prompt_tokenization(model_directory, tmp_path):
    tokenizer = create_tokenizer()
    rows = []
    expected_ids = []
    for index in range(2100):  # more than two batches of 1024
        text = f"w{index % 53} w{index // 53}"
        if index % 3:
            rows.append({"prompt": text})
            expected_ids.append(tokenizer.encode(text))
        else:
            messages = [{"role": "user", "content": text}]
            rows.append({"prompt": messages})
            expected_ids.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
    run = run_training(model_directory, tmp_path, {"train_dataset": rows}, max_steps=0)
    assert [prompt.ids for prompt in run.train_prompts] == expected_ids


def test_lone_surrogate_error_names_the_row(model_directory, tmp_path):
    with pytest.raises(rlkit.RunError, match=r"Row 2 of .* surrogates"):
        run_training(model_directory, tmp_path, {"train_dataset": [{"prompt": "w1"}, {"prompt": "w1 \ud83d"}]})


def test_each_epoch_is_a_new_permutation_and_ends_with_an_evaluation(model_directory, tmp_path):
    options = {"max_steps": None, "num_train_epochs": 2, "prompts_per_step": 5, "eval_strategy": "epoch"}
    run = run_training(model_directory, tmp_path, **options)
    prompts = [sample["prompt"] for sample in read_completions(tmp_path)[::4]]
    expected_prompts = sorted(row["prompt"] for row in create_rows())
    assert sorted(prompts[:12]) == expected_prompts
    assert sorted(prompts[12:24]) == expected_prompts
    assert prompts[:12] != prompts[12:24]
    assert [metrics["step"] for metrics in run.evaluations] == [0, 3, 5]


def test_image_loads_from_a_path(get_tiny_model, tmp_path):
    create_image_rows()[0]["images"][0].save(tmp_path / "image.png")
    rows = [{"prompt": "w1", "image": str(tmp_path / "image.png")}, {"prompt": "w2", "image": None}]
    run = run_training(get_tiny_model("qwen2_5_vl"), tmp_path / "run", {"train_dataset": rows})
    assert [IMAGE_ID in prompt.ids for prompt in run.train_prompts] == [True, False]


def test_missing_image_error_names_the_row_and_the_path(get_tiny_model, tmp_path):
    rows = [{"prompt": "w1", "image": str(tmp_path / "missing.png")}]
    with pytest.raises(rlkit.RunError, match="Row 1 .*missing.png"):
        run_training(get_tiny_model("qwen2_5_vl"), tmp_path / "run", {"train_dataset": rows})


def test_parallel_image_processing_preserves_row_order(get_tiny_model, tmp_path):
    rows = [row for split in "abcd" for row in create_image_rows(split)]
    run = run_training(get_tiny_model("qwen2_5_vl"), tmp_path, {"train_dataset": rows}, max_steps=0)
    for row, prompt in zip(rows, run.train_prompts, strict=True):
        if row["images"]:
            expected = run.processor(text=[prompt.text], images=row["images"], add_special_tokens=False)
            assert prompt.ids == list(expected["input_ids"][0])
            assert row["prompt"] in prompt.text


def test_truncated_image_error_names_the_first_invalid_row(get_tiny_model, tmp_path):
    rows = [row for split in "abcd" for row in create_image_rows(split)]
    truncated_image = encode_png(rows[0]["images"][0])[:200]
    for index in (29, 41):
        rows[index]["images"] = [truncated_image]
    with pytest.raises(rlkit.RunError, match="Row 30 .*truncated"):
        run_training(get_tiny_model("qwen2_5_vl"), tmp_path, {"train_dataset": rows})
