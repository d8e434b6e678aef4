"""Dictionaries, tuples, ragged sequences and Datasets give the sums of a loop over the records."""

import math
import random
from collections import OrderedDict
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

import fedstas_dp
from fedstas_dp import Config, load_config
from fedstas_dp.client.task import Task
from fedstas_dp.data import lazy
from fedstas_dp.data.holdout import held_out
from fedstas_dp.data.records import from_clients
from fedstas_dp.errors import DataError, ModelError
from fedstas_dp.features import build_features

COUNT, WIDTH = 24, 14
_GENERATOR = torch.Generator().manual_seed(0)
LENGTHS = torch.randint(2, WIDTH + 1, (COUNT,), generator=_GENERATOR)
MASK = (torch.arange(WIDTH) < LENGTHS[:, None]).long()
IDS = torch.randint(1, 9, (COUNT, WIDTH), generator=_GENERATOR) * MASK
EXTRA, LABELS = torch.randn(COUNT, 5, generator=_GENERATOR), torch.arange(COUNT) % 3
RAGGED = [row[:length] for row, length in zip(IDS, LENGTHS, strict=True)]
TOKENS = {"input_ids": IDS, "attention_mask": MASK}
TAGS = IDS.masked_fill(MASK == 0, -100)


class Items(Dataset):
    def __init__(self, item, count=COUNT):
        self.item, self.count = item, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.item(row)


class Text(nn.Module):
    def __init__(self, pooled=True):
        super().__init__()
        self.table, self.rnn = nn.Embedding(9, 5), nn.GRU(5, 5, batch_first=True)
        self.pooled, self.head = pooled, nn.Linear(5, 3 if pooled else 9)

    def forward(self, input_ids, attention_mask=None):
        states = self.rnn(self.table(input_ids))[0]
        if attention_mask is not None:
            states = states * attention_mask[..., None]
        return self.head(states.sum(1) if self.pooled else states)


class Unmasked(Text):
    def forward(self, batch):
        return OrderedDict(logits=super().forward(batch["input_ids"]))


class WithExtra(Text):
    def forward(self, ids, extra):
        return super().forward(ids) + self.head(extra)


def labelled(row):
    return {name: column[row] for name, column in TOKENS.items()} | {"labels": LABELS[row]}


def tokens(module, row):
    return module(IDS[[row]], MASK[[row]])


def shifted(outputs, row):
    return F.cross_entropy(outputs[0, :-1], TAGS[row, 1:])


def label(outputs, row):
    return F.cross_entropy(outputs, LABELS[[row]])


# name: (model, one client, the run's loss, one record's loss by plain torch)
FORMS = {
    "dict": (Text, (TOKENS, LABELS), None, lambda m, k: label(tokens(m, k), k)),
    "dataset": (Text, Items(labelled), None, lambda m, k: label(tokens(m, k), k)),
    "ignored mask": (
        Unmasked,
        (TOKENS, LABELS),
        None,
        lambda m, k: label(m({"input_ids": IDS[[k]]})["logits"], k),
    ),
    "ragged": (Text, (RAGGED, LABELS), None, lambda m, k: label(m(RAGGED[k][None]), k)),
    "tuple": (
        WithExtra,
        ((RAGGED, EXTRA), LABELS),
        None,
        lambda m, k: label(m(RAGGED[k][None], EXTRA[[k]]), k),
    ),
    "tags": (
        lambda: Text(pooled=False),
        (RAGGED, RAGGED),
        None,
        lambda m, k: F.cross_entropy(m(RAGGED[k][None])[0], RAGGED[k]),
    ),
    "next token": (
        lambda: Text(pooled=False),
        (TOKENS, TAGS),
        "next_token",
        lambda m, k: shifted(tokens(m, k), k),
    ),
}


def prepared(module, client, loss=None, **changes):
    data = from_clients([client])
    like = data.records.inputs, data.records.targets
    task = Task(load_config(Config(), changes), data.public, like, module, loss)
    return task, task.prepare(data.records)


@cache
def form(name, kind):
    torch.manual_seed(0)
    factory, client, loss, alone = FORMS[name]
    module = factory()
    return module, alone, *prepared(module, client, loss, **{"training.backend": kind})


def sums(task, records, rows, counts=None, clip=None, lengths=None, weights=None):
    weights = task.model.initial() if weights is None else weights
    rows, counts = np.array(rows, np.int64), np.array(counts or [len(rows)])
    data = records.inputs, records.targets
    return task.backend.clipped_sums(weights, *data, rows, counts, clip, lengths)


def gradient(module, loss):
    trained = [p for p in module.parameters() if p.requires_grad]
    parts = torch.autograd.grad(loss, trained, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def check_against_loop(module, alone, task, records, persons, clip, seed):
    counts, lengths = [sum(own) for own in persons], [n for own in persons for n in own]
    rows = np.random.default_rng(seed).integers(COUNT, size=sum(counts))
    noise = torch.randn(len(counts), task.model.size, generator=torch.Generator().manual_seed(seed))
    weights = task.model.initial() + 0.05 * noise
    expected, waiting = torch.zeros_like(weights), iter(rows)
    for client, own in enumerate(persons):
        task.model.load(task.model.parameters(module), weights[client])
        for length in own:
            mean = sum(gradient(module, alone(module, next(waiting))) for _ in range(length))
            expected[client] += mean * min(1 / length, clip / mean.norm())
    found = sums(task, records, rows, counts, clip, np.array(lengths, np.int64), weights)
    assert ((found - expected).norm(dim=1) <= 1e-3 * expected.norm(dim=1)).all()


PERSONS = st.lists(st.lists(st.sampled_from([1, 1, 1, 2, 3]), max_size=4), min_size=1, max_size=3)


@pytest.mark.parametrize("kind", ["fast", "reference"])
@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=4)
@given(persons=PERSONS, clip=st.sampled_from([0.05, 50.0]), seed=st.integers(0, 99))
def test_sums_match_a_loop_over_the_records(name, kind, persons, clip, seed):
    check_against_loop(*form(name, kind), persons, clip, seed)


def test_holding_few_records_at_a_time_changes_nothing(monkeypatch):
    monkeypatch.setattr(lazy, "HELD_VALUES", 20)
    check_against_loop(*form("tuple", "fast"), [[1] * 9, [], [2, 1, 1]], 0.5, 0)


def test_padding_is_cut_by_a_records_own_length_where_the_model_ignores_it():
    def widths(name):
        records = form(name, "fast")[3].inputs
        return [len(records.read(row)[0]) for row in range(COUNT)]

    assert widths("dict") == widths("next token") == [min(-(-n // 4) * 4, WIDTH) for n in LENGTHS]
    assert set(widths("ignored mask")) == {WIDTH}


def test_nothing_public_follows_the_lengths():
    def public(rows):
        task, _ = prepared(Text(pooled=False), (rows, rows))
        return task.outputs, task.any_length, task.fingerprint(), task.synthetic[0].shape

    assert public(RAGGED) == public(RAGGED[::-1]) == public(list(IDS[:4, :3]))


@pytest.mark.parametrize(
    ("client", "message"),
    [
        (([torch.ones(5), torch.ones(4)], [0, 1]), "needs to be fixed"),
        (([torch.ones(1, 5), torch.ones(1, 4)], [0, 1]), "record 1 .* first axis"),
        (({"a": EXTRA, "b": EXTRA[1:]}, LABELS), "one target for each row"),
        (Items(lambda row: (EXTRA[row], 1 // (7 - row))), "record 7 of client"),
        (Items(lambda row: (EXTRA[row], 3 * (row == 9))), "fails on record 9"),
    ],
)
def test_unusable_records_are_named(client, message):
    with pytest.raises(DataError, match=message):
        prepared(nn.Linear(5, 3), client)


@pytest.mark.parametrize(
    ("pooled", "lengths"),
    [
        (lambda x: x.unflatten(1, (-1, 8)).amax(2), (8, 72)),
        (lambda x: x.unflatten(1, (-1, 40)).amax(2), (40, 120)),
        (lambda x: F.avg_pool1d(x, 700), (800, 1500)),
    ],
)
def test_a_model_may_need_a_multiple_or_a_long_record(net, pooled, lengths):
    module = net(lambda m, x: m.a(pooled(x).mean(1, keepdim=True)), a=nn.Linear(1, 3))
    task, records = prepared(module, ([torch.ones(n) for n in lengths], [0, 1]))
    assert task.any_length and sums(task, records, [0, 1]).any()


def test_a_model_that_reshapes_to_its_one_length_keeps_it(net):
    module = net(lambda m, x: m.a(x.view(-1, 16)), a=nn.Linear(16, 3))
    assert not prepared(module, Items(lambda _: (torch.ones(16), 0), 2))[0].any_length


@pytest.mark.parametrize("form", [list, torch.tensor])
@pytest.mark.parametrize("rows", [[[], [1, 2], [3]], [[1, 2], [], [3]]])
def test_a_list_of_tokens_may_be_empty(net, rows, form):
    module = net(lambda m, x: m.a(m.table(x).sum(1)), table=nn.Embedding(9, 4), a=nn.Linear(4, 3))
    task, records = prepared(module, (list(map(form, rows)), [0, 1, 2]))
    losses = (label(module(torch.tensor([row]).long()), k) for k, row in enumerate(rows))
    assert torch.allclose(
        sums(task, records, range(3))[0], gradient(module, sum(losses)), atol=1e-5
    )


def test_a_pandas_series_is_read_by_position():
    pandas = pytest.importorskip("pandas")
    column = pandas.Series([5, 6, 7], index=[2, 0, 1])
    records = from_clients([({"a": column}, column)]).records.inputs
    inputs, target = records.read(0)
    assert inputs.parts[0] == target == 5


def augmented(row):
    return torch.tensor([torch.rand(()), random.random(), np.random.rand()]), 0.0  # noqa: NPY002


def test_augmentation_is_fresh_and_leaves_the_callers_generators_alone():
    records = from_clients([Items(augmented)]).records
    states = random.getstate(), np.random.get_state()[1].tobytes()  # noqa: NPY002
    draws = torch.stack([records.inputs.read(0)[0] for _ in range(50)])
    assert len(draws.unique()) == 150
    assert states == (random.getstate(), np.random.get_state()[1].tobytes())  # noqa: NPY002
    assert records.digest() == from_clients([Items(augmented)]).records.digest()


def test_what_a_record_draws_or_seeds_does_not_reach_the_next():
    def item(row):
        if row in seeding:
            torch.manual_seed(1), random.seed(1), np.random.seed(1)  # noqa: NPY002
        return augmented(row)

    seeding = set()
    records = from_clients([Items(item)]).records.inputs
    seeding.add(1)

    def after(row):
        torch.manual_seed(0)
        records.read(row)
        return torch.cat([records.read(2)[0], torch.rand(1)])

    assert after(0).equal(after(1))


def test_a_record_that_stops_being_readable_contributes_zero(caplog):
    broken = {}
    client = Items(lambda row: (broken.get(row, lambda: EXTRA[row])(), LABELS[row]))
    task, records = prepared(nn.Linear(5, 3), client)
    expected = sums(task, records, [0, 3, 4], clip=1.0)
    broken |= {1: lambda: 1 / 0, 2: lambda: torch.ones(4), 5: lambda: torch.ones(5, 2)}
    assert torch.allclose(sums(task, records, range(6), clip=1.0), expected)
    assert "cannot be read" in caplog.text


def test_views_are_averaged_before_they_are_clipped():
    signs = [1] * 999
    module = nn.Linear(1, 1, bias=False)
    client = Items(lambda _: (torch.tensor([0.5 + signs.pop()]), 0.0), count=2)
    task, records = prepared(module, client, lambda out, _: out.sum(1), **{"training.views": 2})
    signs[:] = [1, -1] * 4
    assert float(sums(task, records, [0, 1], clip=1.0)) == pytest.approx(1.0)
    assert float(sums(task, records, [0, 1], clip=0.1)) == pytest.approx(0.2, rel=1e-3)


def test_the_holdout_of_lazy_records_does_not_follow_their_positions():
    def chosen(start):
        records = from_clients([(RAGGED[start:], LABELS[start:])]).records
        return held_out(records, 0.5, 0).held_out.tolist()

    assert chosen(0)[1:] == chosen(1) and 0 < sum(chosen(0)) < COUNT


def test_next_token_training_reports_perplexity():
    *clients, text = (({k: v.clone() for k, v in TOKENS.items()}, TAGS) for _ in range(3))
    result = fedstas_dp.run(
        model=Text(pooled=False), clients=clients, test=text, loss="next_token", rounds=2
    )
    outputs = result.model(**TOKENS).detach()
    loss = F.cross_entropy(outputs[:, :-1].transpose(1, 2), TAGS[:, 1:])
    assert result.scores["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert "Perplexity" in str(result)


def test_a_run_on_ragged_persons_scores_the_test_set_in_its_order():
    client = [row.repeat(2) for row in RAGGED], LABELS, list(range(COUNT // 2)) * 2
    changes = {"evaluation.holdout": 0.2}
    result = fedstas_dp.run(
        load_config(Config(rounds=2, unit="person"), changes),
        model=Text(),
        clients=[client, ([], [], [])],
        test=(RAGGED, LABELS),
    )
    losses = [label(result.model(row[None]), k).item() for k, row in enumerate(RAGGED)]
    assert result.loss == pytest.approx(np.mean(losses), rel=1e-4)


def test_a_dataset_of_unscaled_inputs_trains_as_well_as_tensors():
    inputs = torch.randn(1500, 4, generator=torch.Generator().manual_seed(0))
    labels, inputs = (inputs[:, 0] > 0).long(), 1000 * inputs
    clients = [Items(lambda row, k=k: (inputs[k + row], labels[k + row]), 600) for k in (0, 600)]
    settings = {"rounds": 4, "noise_seed": 0, "test": (inputs[1200:], labels[1200:])}
    model = nn.Linear(4, 2)
    found = fedstas_dp.run(model=model, clients=clients, **settings)
    pairs = [(inputs[k : k + 600], labels[k : k + 600]) for k in (0, 600)]
    expected = fedstas_dp.run(model=model, clients=pairs, **settings)
    assert found.loss == pytest.approx(expected.loss, rel=1e-2) and found.accuracy > 0.8


def test_a_large_frozen_weight_is_held_once_and_is_not_saved_if_changed():
    module = nn.Sequential(nn.Linear(5, 1 << 14).requires_grad_(False), nn.Linear(1 << 14, 3))
    task, _ = prepared(module, (EXTRA, LABELS))
    assert task.model.training_copy()[0].weight is module[0].weight
    assert task.model.state_dict(task.model.initial()).keys() == module.state_dict().keys()
    module[0].weight.data[0, 0] += 1
    with pytest.raises(ModelError, match="frozen parameter has changed"):
        task.model.state_dict(task.model.initial())


def test_dropout_keeps_its_rate_and_its_mean(net):
    module = net(lambda m, x: F.dropout(m.w * x, 0.3), w=nn.Parameter(torch.ones(20_000)))
    client = torch.ones(2, 20_000), torch.zeros(2)
    kept = sums(*prepared(module, client, lambda out, _: out.sum(1)), [0, 1])[0] * 0.7
    shares = kept.round().long().bincount() / 20_000
    assert shares.tolist() == pytest.approx([0.09, 0.42, 0.49], abs=0.015)


def pretrained(name, dropout=0.0):
    """A tiny model of transformers, its targets, the run's loss and one record's own loss."""
    import peft
    import transformers

    torch.manual_seed(0)
    if "gpt2" in name:
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        sizes = transformers.GPT2Config(vocab_size=9, n_embd=16, n_layer=2, n_head=2, **rates)
        module, kind, targets, loss = (
            transformers.GPT2LMHeadModel(sizes),
            "CAUSAL_LM",
            TAGS,
            "next_token",
        )
    else:
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes = transformers.BertConfig(
            vocab_size=9, intermediate_size=32, num_labels=3, **shape, **rates
        )
        module = transformers.BertForSequenceClassification(sizes)
        kind, targets, loss = "SEQ_CLS", LABELS, None
    if "lora" in name:
        module = peft.get_peft_model(module, peft.LoraConfig(task_type=kind, r=2))

    def alone(module, row):
        return module(input_ids=IDS[[row]], attention_mask=MASK[[row]], labels=targets[[row]]).loss

    return module, targets, loss, alone


@pytest.mark.hf
@pytest.mark.parametrize("name", ["bert", "bert lora", "gpt2", "gpt2 lora"])
def test_transformers_take_the_fast_path_and_match_their_own_loss(name):
    module, targets, loss, alone = pretrained(name)
    task, records = prepared(module, (TOKENS, targets), loss, **{"training.backend": "fast"})
    assert min(len(records.inputs.read(row)[0]) for row in range(COUNT)) < WIDTH
    for seed, clip in enumerate((0.01, 50.0)):
        check_against_loop(module, alone, task, records, [[1] * 8, [], [2, 1, 3]], clip, seed)


@pytest.mark.hf
def test_only_an_adapters_weights_are_saved_and_they_load_back(tmp_path):
    module, *_ = pretrained("bert lora", dropout=0.1)
    clients = [Items(labelled), Items(labelled)]
    result = fedstas_dp.run(model=module, clients=clients, rounds=2, out=tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert saved.keys() == {name for name, p in module.named_parameters() if p.requires_grad}
    expected = result.model(**TOKENS).logits
    assert not module.eval()(**TOKENS).logits.equal(expected)
    assert not module.load_state_dict(saved, strict=False).unexpected_keys
    assert module(**TOKENS).logits.equal(expected)


def test_fixed_features_take_a_list_of_images():
    clients = [(list(torch.rand(9, 1, 6, 6)), [0, 1, 0] * 3)]
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(2))
    model(build_features("dct", (1, 6, 6))(torch.rand(1, 1, 6, 6)))
    assert fedstas_dp.run(model=model, clients=clients, features="dct", rounds=1).report.rounds
