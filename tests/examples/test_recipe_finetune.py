"""The fine-tuning recipe, on distilgpt2 and on a small model with its tokenizer."""

import shutil
import sys

import pytest
import torch
from harness.programs import Recipe, curve
from matplotlib.image import imread
from test_hydra import composed
from torch.utils.data import DistributedSampler

FINETUNE = Recipe("finetune")
STEPS = 3
BRIEF = [
    f"trainer.max_steps={STEPS}",
    "trainer.val_check_interval=1.0",
    "data.max_length=24",
    "data.validation_size=3",
    "data.batch_size=2",
    "model.dropout=false",
]
TEXTS = ["Größe, naïve café — 環.", "The ring\ngoes round.", "Yes"]


@pytest.fixture(scope="module")
def finetune():
    return FINETUNE.load()


@pytest.fixture(scope="module")
def tokenizer(finetune):
    return finetune.transformers.AutoTokenizer.from_pretrained(composed(FINETUNE.folder).model.name)


@pytest.fixture(scope="module", params=["small", pytest.param("real", marks=pytest.mark.long)])
def model_name(request, finetune, tokenizer, tmp_path_factory):
    name = composed(FINETUNE.folder).model.name
    if request.param == "real":
        return name
    folder, library = tmp_path_factory.mktemp("small"), finetune.transformers
    torch.manual_seed(0)
    shape = library.AutoConfig.from_pretrained(name, n_embd=48, n_head=2, n_layer=1)
    library.AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def run(model_name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    output, printed = FINETUNE.train_forked(folder, *BRIEF, f"model.name='{model_name}'")
    yield output, printed
    shutil.rmtree(output / "model")  # 300 MiB, and pytest keeps the folders of several runs


def batches(finetune, tokenizer):
    """Each step's texts, and the validation texts, as the brief run has them."""
    config = composed(FINETUNE.folder, *BRIEF)
    torch.manual_seed(config.seed)
    loaders = finetune.loaders(finetune.read_texts(None), tokenizer, config.data, STEPS * 4)
    training, validation = (loader.dataset for loader in loaders)
    order = [training[index] for index in DistributedSampler(training, 1, 0, seed=config.seed)]
    return [order[start : start + 8] for start in range(0, len(order), 8)], validation


def own_loss(network, texts):
    """The model's own mean over all tokens, which shares no code with the recipe's."""
    labels = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
    return network(labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss


def test_two_ranks_with_accumulation_have_the_curve_of_one_process(
    finetune, tokenizer, model_name, run
):
    config = composed(FINETUNE.folder)
    assert (config.trainer.devices, config.trainer.accumulate_grad_batches) == (2, 2)
    steps, validation = batches(finetune, tokenizer)
    # With equal lengths, an unweighted mean would pass too.
    assert all(max(map(len, texts)) > 2 * min(map(len, texts)) for texts in steps)
    _, network = finetune.load(model_name)
    optimizer = torch.optim.AdamW(network.parameters(), config.model.learning_rate, fused=True)
    losses, validated = [], [own_loss(network, validation).item()]
    for texts in steps:
        optimizer.zero_grad()
        loss = own_loss(network, texts)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    validated.append(own_loss(network, validation).item())

    output, _ = run
    assert curve(output, "weight") == [sum(len(text) - 1 for text in texts) for texts in steps]
    assert curve(output, "train_loss") == pytest.approx(losses, rel=1e-4)
    assert curve(output, "val_loss") == pytest.approx(validated, rel=1e-4)
    assert validated[1] < validated[0]


def test_it_leaves_the_tuned_model_and_a_plot(finetune, run):
    output, printed = run
    assert str(output / "loss.png") in printed
    assert imread(output / "loss.png").std() > 0
    assert str(output / "model") in printed
    tokenizer, network = finetune.load(str(output / "model"))
    loss = own_loss(network, batches(finetune, tokenizer)[1]).item()
    assert loss == pytest.approx(curve(output, "val_loss")[-1], rel=1e-4)


def test_it_runs_on_the_ring_with_no_warning(run):
    assert "distributed_backend=ring" in run[1]
    warnings = [line for line in run[1].splitlines() if ".py:" in line]
    assert [line for line in warnings if "is waiting at set-up" not in line] == []


def test_another_aggregation_trains_with_no_weight(model_name, tmp_path):
    overrides = f"model.name='{model_name}'", "strategy/aggregation=mean", "trainer.max_steps=1"
    output, _ = FINETUNE.train_forked(tmp_path, *BRIEF, *overrides)
    shutil.rmtree(output / "model")
    assert curve(output, "weight") == [4]  # two batches on each rank


def test_a_tilde_is_the_home_folder(finetune, run, tmp_path, monkeypatch):
    (tmp_path / "texts.txt").write_text("\n\n".join(TEXTS), encoding="utf-8")
    (tmp_path / "model").symlink_to(run[0] / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert finetune.read_texts("~/texts.txt") == TEXTS
    assert finetune.load("~/model")[1].name_or_path == str(tmp_path / "model")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_bom_and_line_endings_do_not_change_the_texts(finetune, tmp_path, encoding, newline):
    content = "\n\n".join(TEXTS) + "\n \t\n\n" + TEXTS[0] + "\n"
    (tmp_path / "texts.txt").write_text(content, encoding=encoding, newline=newline)
    assert finetune.read_texts(str(tmp_path / "texts.txt")) == TEXTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param(b"\n\n", "has 0 different texts", id="empty"),
        pytest.param(b"one\ntwo\n", "blank line", id="no blank line"),
        pytest.param("a\n\nb".encode("utf-16"), "not UTF-8", id="utf-16"),
        pytest.param("a\n\nb".encode("utf-16-le"), "NUL.*UTF-16", id="utf-16-le"),
    ],
)
def test_an_unusable_file_is_refused_by_name(finetune, tmp_path, content, message):
    if content is not None:
        (tmp_path / "texts.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"data\.path: .*texts\.txt.*{message}"):
        finetune.read_texts(str(tmp_path / "texts.txt"))


@pytest.mark.parametrize("max_length", [1, 2, 5, 100])
def test_cutting_a_text_loses_no_target(finetune, tokenizer, max_length):
    pieces = finetune.encode(TEXTS, tokenizer, max_length)
    assert all(2 <= len(piece) <= max_length + 1 for piece in pieces)
    targets = [[*tokenizer.encode(text)[1:], tokenizer.eos_token_id] for text in TEXTS]
    assert torch.cat([piece[1:] for piece in pieces]).tolist() == [t for ts in targets for t in ts]


def test_two_texts_are_enough_and_stay_apart(finetune, tokenizer):
    loaders = finetune.loaders(TEXTS[:2], tokenizer, composed(FINETUNE.folder).data, batches=5)
    training, validation = ({tuple(t.tolist()) for t in loader.dataset} for loader in loaders)
    assert len(loaders[0]) == 5
    assert len(training) == len(validation) == 1
    assert training != validation


def test_a_folder_without_a_model_is_refused_by_name(finetune, tmp_path):
    with pytest.raises(SystemExit, match=r"model\.name: cannot load"):
        finetune.load(str(tmp_path))


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r"pip install 'lightning-ringstrategy\[finetune\]'"):
        FINETUNE.load()


@pytest.mark.long
def test_the_default_run_learns(tmp_path):
    before, *_, after = curve(FINETUNE.train(tmp_path)[0], "val_loss")
    assert after < before - 0.5
