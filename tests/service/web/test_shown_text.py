"""Cards, messages and the lines of configs, as the pages show them."""

import re

import pytest

from blockport import migrate_config
from blockport.errors import ConfigError
from blockport.service.web.filters import prose
from blockport.service.web.texts.cards import render_card
from blockport.service.web.texts.config_lines import key_lines, line_of_error
from support.checkpoints import ROOT

TRAINING = (ROOT / "examples" / "legacy-training.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("Begin with <s>, end with <eos>.", "<p>Begin with &lt;s&gt;, end with &lt;eos&gt;.</p>"),
        ("<s>[INST] a</s> ~~b~~ <b>c</b>", "<p>&lt;s&gt;[INST] a&lt;/s&gt; <s>b</s> <b>c</b></p>"),
        ("<think>\n**a**", "<p>&lt;think&gt;\n<strong>a</strong></p>"),
        ("<div align=center><p>a <unk></p></div>", "<p>a &lt;unk&gt;</p>"),
        ("`<s>`", "<p><code>&lt;s&gt;</code></p>"),
    ],
)
def test_a_token_in_a_card_is_text(text, html):
    assert render_card(text, "/").html.strip() == html


@pytest.mark.parametrize("middle", ["Read this first.", "Note: read this first.", "# Read this first", "- read: [this"])
def test_prose_between_two_rules_is_not_front_matter(middle):
    card = render_card(f"---\n{middle}\n\n---\nMore.", "/")
    assert (card.front_matter, "this" in card.html) == ("", True)


@pytest.mark.parametrize(
    ("keys", "licence"),
    [
        ("license: mit", "mit"),
        ("license: other\r\nlicense_name: ours", "ours"),
        ("license: [a, b]", "a, b"),
        ("a: 1", ""),
    ],
)
def test_the_licence_comes_from_the_front_matter(keys, licence):
    card = render_card(f"---\n{keys}\n---\nText", "/")
    assert (card.licence, card.front_matter.strip(), card.html.strip()) == (licence, keys, "<p>Text</p>")


def test_every_link_within_a_card_has_its_anchor():
    text = "[a](#to-use-it) [b](#to-use-it-1) [c](#Main)\n# To *use* `it`?\n# To use it\n<a name=Main></a>"
    html = render_card(text, "/").html
    assert re.findall('href="#(.*?)"', html) == re.findall('(?:id|name)="(.*?)"', html)
    assert 'name="card-main"' in html


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "fast-llm-0.3 cannot. Formats that fit: hf, fast-llm.",
            "Fast-LLM 0.3 cannot. Formats that fit: Hugging Face, Fast-LLM 0.4.",
        ),
        ("Pass `context_length` for `hf:llama`.", "Pass “Context length” for Hugging Face (llama)."),
        ("Run convert --to hf on hf://a/b, hf/c, a/fast-llm, a/b-hf or 'hf'.", None),
    ],
)
def test_a_message_names_targets_and_options_in_words(message, shown):
    assert prose(message).unescape() == (shown or message)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("training_dtype: bf16", "training_dtype: bf17"),
        ("training_dtype: bf16", "optimization_dtype: 32"),
        (" hidden_size: 32", " hiden_size: 32"),
        ("theta: 300.0", "theta: -1"),
        ("[m2, t, m2]", "[m2, x, m2]"),
        ("distributed:", "distribution:"),
    ],
)
def test_a_wrong_key_or_value_is_refused_and_its_line_found(tmp_path, right, wrong):
    text, path = TRAINING.replace(right, wrong), tmp_path / "config.yaml"
    path.write_text(text)
    with pytest.raises(ConfigError) as refusal:
        migrate_config(path, to="fast-llm")
    line = line_of_error(text, str(refusal.value).removeprefix(f"{path}: "))
    assert wrong in text.splitlines()[line - 1]


@pytest.mark.parametrize(
    ("right", "changed", "left"),
    [
        ("test_iters: 0", "export: {format: fast_llm, data_type: bf17}", ["training.export.data_type"]),
        ("test_iters: 0", "export: {format: fast_llm, data_type: bf16}", []),
        ("training_dtype", "trainig_dtype", ["model.distributed.trainig_dtype"]),
    ],
)
def test_what_is_left_to_do_has_its_line_in_the_result(tmp_path, right, changed, left):
    path = tmp_path / "config.yaml"
    path.write_text(TRAINING.replace(right, changed))
    report = migrate_config(path, to="fast-llm", gpus=1)
    assert list(report.obsolete_keys) == left
    for key in left:
        assert key.rpartition(".")[2] in report.text.splitlines()[key_lines(report.text)[key] - 1]
