import copy
import pickle
from collections import OrderedDict
from contextlib import nullcontext
from decimal import Decimal
from functools import partial
from itertools import islice
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import MinMaxScaler
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
)

import fedstas_dp
from fedstas_dp.config.data import DataConfig
from fedstas_dp.data import shelf
from fedstas_dp.data.holdout import held_out
from fedstas_dp.data.lazy import LazyRecords, form
from fedstas_dp.data.load import load
from fedstas_dp.data.records import clients_digest, from_clients
from fedstas_dp.errors import DataError
from privacy.subsets import repeats

X, Y = np.arange(12.0).reshape(4, 3), np.array([0, 1, 2, 1], np.int32)


def test_arrays_datasets_and_empty_clients_mix():
    dataset = TensorDataset(torch.tensor(X), torch.tensor(Y))
    data = from_clients(
        {
            "d": (X[:1], Y[:1]),
            "a": ([], []),
            "c": Subset(dataset, []),
            "b": Subset(dataset, [3, 2]),
        },
        test=TensorDataset(torch.tensor(X), torch.tensor(Y)),
    )
    records, public = data.records, data.public
    assert public.names == ("a", "b", "c", "d")
    assert records.offsets.tolist() == [0, 0, 2, 2, 3]
    assert records.inputs.tolist() == X[[3, 2, 0]].tolist()
    assert (records.inputs.dtype, records.targets.dtype) == (torch.float32, torch.int64)
    assert (public.input_shape, public.outputs, public.task) == ((3,), None, "classification")
    assert len(public.test[0]) == 4


def test_token_ids_stay_whole_and_float_targets_mean_regression():
    data = from_clients([(X.astype(np.int64), Y / 2)])
    assert (data.records.inputs.dtype, data.public.task) == (torch.int64, "regression")


def test_records_that_would_add_nothing_are_counted(caplog):
    from_clients([(X, Y / 2)], test=(X + 1, Y / 2))
    assert not caplog.text
    inputs, targets = X.copy(), Y / 2
    inputs[0, 1], inputs[1, 2], targets[3] = np.nan, -np.inf, np.inf
    from_clients([(inputs, targets), (X, Y / 2)], test=(inputs + 1, Y / 2))
    assert "3 of 8 training records" in caplog.text
    assert "2 of 4 test records" in caplog.text


def test_a_site_with_no_rows_keeps_its_shape():
    assert from_clients([(X[:0], Y[:0])]).records.inputs.shape == (0, 3)


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ([], "at least one client"),
        ([(X, Y[:2])], "one target for each input"),
        ([(X, Y), (X[:, :2], Y)], r"inputs of client 'client-1'.*\(2,\)"),
        ([(X, Y), (X, Y / 2)], "targets of client 'client-1'"),
        ([(X, list("abcd"))], "arrays of numbers"),
        ((X, Y), "pair"),
        ([TensorDataset(torch.zeros(2))], "each item"),
        ([DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)))], "Pass its dataset"),
        ([(X * [1, np.nan, 1], Y)], "4 of 4 training records hold a NaN"),
    ],
)
def test_mismatches_are_named(clients, message):
    with pytest.raises(DataError, match=message):
        from_clients(clients)


def test_the_digest_follows_values_and_ownership():
    variants = [[(X, Y)], [(X + 1, Y)], [(X, Y[::-1])], [(X[:1], Y[:1]), (X[1:], Y[1:])]]
    digests = [from_clients(clients).records.digest() for clients in variants]
    assert len(set(digests)) == 4
    assert from_clients([(X.copy(), Y)]).records.digest() == digests[0]


class Jittered(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.rand(3), 0, f"person {k}") for k in range(4))


def test_a_streams_draws_do_not_follow_the_users_seed():
    def digest():
        torch.manual_seed(0)
        return from_clients([Jittered()], unit="record").records.digest()

    assert digest() != digest()


def test_a_person_in_a_test_dataset_is_refused():
    with pytest.raises(DataError, match="Split the data by person"):
        from_clients([Jittered()], Jittered(), unit="person")


@pytest.mark.parametrize(
    ("one", "other"), [(b"P7", "P7"), (UUID(int=7), str(UUID(int=7))), (Decimal("7.00"), 7)]
)
def test_a_person_is_the_same_in_any_type(one, other):
    first, second = (X[:1], Y[:1], [one]), (X[1:2], Y[1:2], [other])
    assert len(from_clients([first, second], unit="person").records.inputs) == 1
    with pytest.raises(DataError, match="Split the data by person"):
        from_clients([first], second, unit="person")


def test_a_record_that_datasets_hold_twice_is_refused():
    whole = TensorDataset(torch.tensor(X[:4]), torch.tensor(Y[:4]))
    first, second, twice = Subset(whole, [0, 1]), Subset(whole, [2, 3]), Subset(whole, [3, -1])
    assert len(from_clients([first], second).records.inputs) == 2
    assert len(from_clients([first, twice], unit="client").records.inputs) == 4
    for clients, unit in [
        ([first, twice], "record"),
        ([ConcatDataset([first] * 2)], "record"),
        ([first, Subset(ConcatDataset([second, first]), [2])], "client"),
    ]:
        with pytest.raises(DataError, match="more than once"):
            from_clients(clients, unit=unit)
    with pytest.raises(DataError, match="in the test set"):
        from_clients([first], whole)


class Stored(torch.utils.data.Dataset):
    """Loads its own copy of 30 records, and transforms each as it is read."""

    def __init__(self, form, seed=0, scale=1.0, root="."):
        x = np.random.default_rng(seed).integers(256, size=(30, 6))
        self.root, self.scale, self.read = root, scale, lambda row: x[row]
        self.labels, self.stored = [row % 2 for row in range(30)], form(x)

    def __len__(self):
        return 30

    def __getitem__(self, row):
        return self.read(row) * self.scale, self.labels[row]


def file_names(x):
    return [(f"{row}.png", 0) for row in range(len(x))]


@pytest.mark.parametrize(
    "form", [np.array, torch.tensor, pd.DataFrame, np.ndarray.tolist, file_names]
)
def test_one_data_set_under_two_transforms_is_refused(form, tmp_path):
    plain, scaled = Stored(form), Stored(form, scale=2.0)
    for clients in [ConcatDataset([plain, scaled])], [plain, scaled]:
        with pytest.raises(DataError, match="more than once"):
            from_clients(clients)
    assert repeats([ConcatDataset([plain, scaled])]) == 30
    from_clients([Subset(plain, range(20))], Subset(scaled, range(20, 30)))
    from_clients([plain, Stored(form, seed=1, root=tmp_path)])


class Served(torch.utils.data.Dataset):
    """Gives `serve(x, index)` for 40 random records that it does not show."""

    def __init__(self, serve, seed=0, size=40):
        x = np.random.default_rng(seed).normal(size=(40, 3))
        self.read, self.size = partial(serve, x), size

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        return self.read(row) + torch.rand(3).numpy(), 0


def test_a_dataset_may_not_serve_a_record_again_under_a_random_transform():
    for clients in (
        [Served(lambda x, row: x[row % 40], size=120)],
        [Served(lambda x, _: x[torch.randint(40, ()).item()])],
        [Served(lambda x, row: x[row]), Served(lambda x, row: x[row], size=39)],
    ):
        with pytest.raises(DataError, match="more than once"):
            from_clients(clients)
    from_clients([Served(lambda x, row: x[row], seed) for seed in range(2)])


@pytest.mark.parametrize("other", ["client", "test set", "scaler"])
def test_datasets_may_not_share_a_cache_or_fit_a_scaler(other):
    cache, scaler = {}, MinMaxScaler()

    def serve(x, row):
        if other == "scaler":
            return scaler.partial_fit(x[[row]]).transform(x[[row]])[0]
        return cache.setdefault(row, x[row])

    first, second = Served(serve), Served(serve, seed=1)
    given = {"client": ([first, second],), "test set": ([first], second), "scaler": ([first],)}
    with pytest.raises(DataError, match="read before it"):
        from_clients(*given[other])


def test_a_dataset_that_draws_from_a_data_frame_is_refused():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)))
    drawing = Served(np.take)
    drawing.read = lambda _: frame.iloc[torch.randint(40, ()).item()].to_numpy()
    with pytest.raises(DataError, match="more than once"):
        from_clients([drawing])


def test_a_cache_of_recent_items_keeps_each_under_its_own_key():
    cache = OrderedDict()

    def serve(x, row):
        cache.setdefault(row, x[row])
        cache.move_to_end(row)
        return cache[row]

    data = Served(serve)
    first = [data.read(row) for row in range(40)]
    for rows in np.random.default_rng(0).permuted(np.tile(np.arange(40), (3, 1)), axis=1).tolist():
        from_clients([Subset(data, rows[:30])], Subset(data, rows[30:]))
        assert all(np.array_equal(item, first[row]) for row, item in cache.items())


@pytest.mark.parametrize("room", [1, 1 << 20])
def test_a_test_set_is_not_read_once_a_private_record_has_been(monkeypatch, room):
    monkeypatch.setattr(shelf, "MOST_IN_MEMORY", room)
    reads = []

    def noting(name):
        return lambda x, row: (reads.append(name), x[row])[1]

    held = from_clients([Served(noting("private"))], Served(noting("test"), 1)).public.test[0]
    inputs = held.tensors()[0]
    assert pickle.loads(pickle.dumps(held.sources[0]))[39][0].tolist() == inputs[39].tolist()
    assert held.tensors()[0].equal(inputs) and reads == sorted(reads, reverse=True)
    assert held.sources[0]._file._rolled == (room == 1)


def test_a_stream_cannot_change_the_test_set():
    shift = np.zeros(3)

    class Moving(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield np.add(shift, 1, out=shift), 0

    def test_set():
        return Served(lambda x, row: x[row] + shift - torch.rand(3).numpy(), 1)

    inputs = from_clients([Moving()], test_set()).public.test[0].tensors()[0]
    assert abs(inputs.mean()) < 0.5 and shift.all()


def test_each_test_item_has_its_own_draws_and_no_private_one_follows_the_count():
    test = from_clients([Served(lambda x, row: x[row])], Served(lambda x, _: x[0], 1))
    assert len(test.public.test[0].tensors()[0].unique(dim=0)) == 40

    def first_hash(size):
        own = [np.random.default_rng() for _ in range(size)]
        data = Served(lambda x, row: x[row] + own[row].random(), size=size)
        return from_clients([data]).records.inputs.hashes[0].tolist()

    assert first_hash(30) == first_hash(31)


@pytest.mark.parametrize("kind", ["image", "drawn", "blank"])
def test_a_dataset_may_not_balance_its_classes_by_repeats(kind):
    class Balanced(Served):
        def __getitem__(self, row):
            drawn = torch.randint(2, ()).item() * (kind == "drawn")
            return self.stored[row if row % 2 else drawn], 0

    balanced = Balanced(np.take)
    balanced.stored = np.random.default_rng(0).normal(size=(40, 3 if kind == "drawn" else 30))
    balanced.stored[0] *= kind != "blank"  # Blank items may be equal by chance.
    with nullcontext() if kind == "blank" else pytest.raises(DataError, match="more than once"):
        from_clients([balanced])


def test_a_test_set_that_varies_by_itself_is_kept_as_first_read():
    shift = np.zeros(3)
    test = Served(lambda x, row: x[row] + shift + np.random.default_rng().random() / 99, 1)
    held = from_clients([Served(lambda x, row: x[row])], test).public.test[0]
    before = held.tensors()[0]
    shift += 1
    assert held.tensors()[0].equal(before)


def test_items_that_a_transform_makes_equal_are_held_out_whatever_their_place():
    def held(first):
        data = Served(lambda x, row: x[row] * (row > 3))
        return held_out(from_clients([Subset(data, range(first, 40))]).records, 0.5, 0).held_out

    assert all(np.array_equal(held(0)[first:], held(first)) for first in (1, 2, 3))


def test_a_dataset_that_runs_the_model_leaves_no_record_in_it():
    class Keeping(torch.nn.Linear):
        def forward(self, x):
            self.last = x.detach()
            return super().forward(x)

    model = Keeping(3, 2)
    data = Served(lambda x, row: (model(torch.tensor(x[row]).float()), x[row])[1])
    assert not hasattr(fedstas_dp.run(model=model, clients=[data], rounds=1).model, "last")


def test_equal_labels_and_indices_do_not_make_data_sets_equal():
    def indices(x):
        return [(row // 4, row % 4) for row in range(len(x))]

    assert len(from_clients([Stored(indices), Stored(indices, seed=1)]).records.inputs) == 60


class Mine(torch.utils.data.Dataset):
    def __init__(self, read, size, **held):
        vars(self).update(held, read=read, size=size)

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        return self.read(self, row)


def split(whole, rows):
    return Mine(lambda s, k: s.whole[s.rows[k]], len(rows), whole=whole, rows=rows)


def test_repeats_are_found_through_a_users_own_datasets():
    x, y = torch.arange(24.0).view(8, 3), torch.arange(8) % 2
    made = Mine(lambda _, k: (torch.rand(3) + k, k % 2), 8)

    def own(rows):
        part = slice(rows[0], rows[-1] + 1)
        return Mine(lambda s, k: (s.x[k], int(s.y[k])), len(rows), x=x[part], y=y[part])

    def picked(rows):
        return Mine(lambda s, k: (s.x[rows[k]], s.y[rows[k]]), len(rows), x=x, y=y)

    for share in (own, picked, partial(split, made), partial(split, TensorDataset(x, y))):
        from_clients([share([0, 1, 2]), share([3, 4])], share([5, 6]))
        with pytest.raises(DataError, match="more than once"):
            from_clients([share([0, 1, 2]), share([2, 3])])
        with pytest.raises(DataError, match="in the test set"):
            from_clients([share([0, 1, 2])], share([2, 3]))
    with pytest.raises(DataError, match="in the test set"):
        from_clients([own([0, 1, 2])], (x[2:], y[2:]))


@pytest.mark.parametrize("labels", [np.array, list, lambda y: y / 3])
@pytest.mark.parametrize("target", [lambda y: y, float, lambda y: torch.tensor(y).float()])
def test_an_oversampled_row_is_found_whatever_its_targets_type(labels, target):
    def picked(rows):
        return Mine(lambda s, k: (s.x[rows[k]], target(s.y[rows[k]])), len(rows), x=X, y=labels(Y))

    from_clients([picked([2, 0]), picked([1])], picked([3]))
    with pytest.raises(DataError, match=r"more than once.*public constant"):
        from_clients([picked([0, 1, 2, 2, 2])])
    with pytest.raises(DataError, match="in the test set"):
        from_clients([picked([2, 0])], picked([3, 2]))


def test_a_row_that_changes_its_person_contributes_zero(caplog):
    rows = [(X[k], Y[k], ("north", torch.tensor(k % 2))) for k in range(4)]
    records = from_clients([Mine(lambda _, k: rows[k], 4)], unit="person").records.inputs
    assert all(map(records.read, range(4)))
    rows[0], rows[1] = rows[1], rows[0]
    assert [records.read(row) is None for row in range(4)] == [True, False, True, False]
    assert "order to stay fixed" in caplog.text


def test_tuple_ids_may_differ_in_one_part():
    ids = [("north", 7), ("south", "007"), ("North", 8), ("north", "7")]
    assert len(from_clients([(X, Y, ids)], unit="person").records.persons) == 4


WINDOW_FORMS = [
    lambda w, y: (w, y),
    lambda w, y: (w.numpy()[::-1], y),
    lambda w, y: (list(w), y),
    lambda w, y: ({"series": w, "age": y.clone()}, y),
    TensorDataset,
    lambda w, y: Subset(TensorDataset(w, y), [3, 1, 0]),
    lambda w, y: ConcatDataset([TensorDataset(w, y)]),
    lambda w, y: Mine(lambda s, k: (torch.from_numpy(s.w[k]), 0), 4, w=w.numpy()),
]


@pytest.mark.parametrize("given", WINDOW_FORMS)
def test_sliding_windows_are_not_separate_records(given):
    series, y = torch.arange(60.0).view(20, 3), torch.tensor(Y)
    for some in series, series[:, 0], series[:, :2], series.T.contiguous().T:
        with pytest.raises(DataError, match="overlap in memory"):
            from_clients([given(some.unfold(0, 4, 3)[:4], y)])
        from_clients([given(some.unfold(0, 4, 3)[:4], y)], unit="client")
        for apart in some.unfold(0, 4, 3)[:4].clone(), some.unfold(0, 4, 4)[:4]:
            from_clients([given(apart, y)])
    from_clients([given(series.T.contiguous().T[:4], y)])


def test_the_windows_of_a_series_belong_to_one_unit():
    series = torch.arange(40.0)
    windows = series.unfold(0, 4, 1)
    from_clients([(windows[:4], Y, [0] * 4)], (windows[7:11], Y), unit="person")
    for ids, test in ([0, 0, 1, 1], None), ([0] * 4, (windows[6:10], Y)):
        with pytest.raises(DataError, match="overlap in memory"):
            from_clients([(windows[:4], Y, ids)], test, unit="person")
    for read in [
        lambda s, k: (s.v[4 * k : 4 * k + 4], s.v[4 * k + 1 : 4 * k + 5]),  # Next-token blocks.
        lambda s, k: ((s.v + k)[k : k + 4], 0),  # Freed memory is used again.
        lambda s, k: ((s.v[k : k + 1], s.mask[: k + 2], s.left[k:]), 0),
    ]:
        from_clients([Mine(read, 8, v=series, mask=torch.ones(12), left=torch.ones(12))])


@pytest.mark.parametrize("unit", ["record", "client"])
@pytest.mark.parametrize(
    "given",
    [
        torch.tensor,
        lambda x: list(x.copy()),
        lambda x: pa.table({"a": x[:, 0] > 0, "b": x[:, 1], "c": x[:, 2] > 0}),
    ],
)
def test_clients_are_compared_by_content_in_any_form(given, unit):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 3)), rng.integers(2, size=300)

    def gather(x, *parts):
        from_clients([(given(x[part]), y[part]) for part in parts], unit=unit)

    small = [slice(k, k + 2) for k in range(0, 80, 2)]
    for parts in [slice(200), slice(100, 300)], [slice(300)] * 4, small * 2:
        with pytest.raises(DataError, match=r"more than once.*own person id"):
            gather(x, *parts)
    for common in x.round(), x.round(1), x * 0:
        gather(common, slice(100), slice(0), slice(100, 300))
    gather(x, np.tile(np.arange(100), 3), slice(100, 300))


def test_a_person_may_have_equal_rows_at_two_clients():
    x, ids = np.random.default_rng(0).normal(size=(60, 3)), np.arange(60)
    clients = [(x.copy(), ids % 2, ids) for _ in range(2)]
    data = from_clients(clients, unit="person", sites_per_person=2)
    assert len(data.records.inputs) == 120 and clients_digest(clients)


def test_a_third_element_needs_a_stated_unit():
    x, y, ids = torch.tensor(X), torch.tensor(Y), torch.zeros(4)
    items = Mine(lambda _, k: (x[k], y[k], "one"), 4)
    for client in (x, y, ids), ({"input": x}, y, ids), TensorDataset(x, y, ids), items:
        with pytest.raises(DataError, match=r"unit = 'person'.*unit = 'record'"):
            from_clients([client])
        from_clients([client], unit="record")
    settings = {"model": torch.nn.Linear(3, 3), "clients": [(x, y, ids)], "rounds": 1}
    with pytest.raises(DataError, match="third element"):
        fedstas_dp.run(**settings)
    fedstas_dp.run(**settings, unit="record")


def rows_of(count, seed=0):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, torch.arange(count) % 2)


def other(row, chance, count=40):
    """An index drawn at random, or else this one. The scan's one draw is above 0.3."""
    return int(torch.randint(count, ())) if torch.rand(()) < chance else row


class Balanced(TensorDataset):
    def __getitem__(self, row):
        return super().__getitem__(other(row, 0.2))


@pytest.mark.parametrize(
    "read",
    [
        lambda s, k: s.inner[other(k, 0.2)],
        lambda s, k: (s.inner[k][0] + s.inner[other(k, 0.2)][0], k % 2),
        lambda s, k: (s.inner[other(k, 1)][0] + s.inner[k][0], k % 2),
        lambda s, k: (s.inner[k][0] + s.inner[k - 1][0], k % 2),
        None,
    ],
)
def test_a_wrapper_may_not_serve_another_items_record(read):
    client = Mine(read, 40, inner=rows_of(40)) if read else Balanced(*rows_of(40).tensors)
    with pytest.raises(DataError, match="another item serves"):
        from_clients([client])
    from_clients([client], unit="client")


def test_a_read_that_reaches_another_units_record_contributes_zero(caplog):
    def read(s, k):
        return *s.inner[s.swaps.get(k, k)], k // 2

    client = Mine(read, 40, inner=rows_of(40), swaps={})
    for unit, zero in ("record", [0, 2]), ("person", [2]):
        records = copy.deepcopy(from_clients([client], unit=unit).records.inputs)
        records.sources[0].swaps.update({0: 1, 2: -1})
        records.find_generators()
        assert [row for row in range(40) if records.read(row) is None] == zero
    assert "contributes zero: it reads a record of an inner Dataset" in caplog.text


def test_items_may_share_the_entries_of_a_lookup_table():
    ids = np.random.default_rng(0).integers(30, size=(40, 3))
    for entries in [
        lambda k: ids[k],
        lambda k: [k % 2],
        lambda k: [other(k, 1, 30)],
        lambda k: [ids[k, other(k, 1, 3)]],
    ]:

        def read(s, k, entries=entries):
            return s.inner[k][0] + sum(s.table[j][0] for j in entries(k)), k % 2

        data = from_clients(
            [Mine(read, 40, inner=rows_of(40), table=TensorDataset(rows_of(30, 1)[:][0]))]
        )
        assert all(map(data.records.inputs.read, range(40)))


def test_datasets_may_share_a_buffer_a_constant_or_a_lookup_table():
    table, buffer, y = torch.eye(4), torch.zeros(4), torch.arange(4) // 2
    inner, ids = TensorDataset(table), [0, 1, 1, 3]
    for read in [
        lambda s, k: (s.buffer.fill_(k), s.y[k]),
        lambda s, k: (s.table[0], s.y[k]),
        lambda s, k: (s.table[ids[k]], s.y[k]),
        lambda s, k: ((s.table[k], torch.rand(2)), s.y[k]),
        lambda s, k: (inner[ids[k]][0], s.y[k]),
    ]:
        from_clients([Mine(read, 4, table=table, buffer=buffer, y=y.clone()) for _ in range(2)])


def test_data_that_was_checked_for_clients_serves_no_run_on_records():
    from_clients([(X, Y)]).check_unit("client", 1)
    with pytest.raises(DataError, match="not arranged"):
        from_clients([(X, Y)], unit="client").check_unit("record", 1)


@pytest.mark.parametrize("given", [lambda x: x, list])
def test_a_test_set_that_copies_the_clients_rows_is_refused(given):
    x, y = torch.arange(300.0).view(100, 3), torch.arange(100) % 2
    clients = [(given(x[:50]), y[:50]), (given(x[50:]), y[50:])]
    from_clients(clients, (given(x + 0.5), y))
    with pytest.raises(DataError, match="also among the private"):
        from_clients(clients, (given(x[10:].clone()), y[10:]))


def test_clients_may_not_be_named_by_their_persons():
    def gather(ids):
        from_clients({name: (X[:2].copy(), Y[:2], own) for name, own in ids.items()}, unit="person")

    gather({0: [0, 0], 1: [1, 1]})
    gather({3: [3, 4], 7: [7, 8], 9: [9, 9]})
    for ids in ({"MRN7": ["MRN7"] * 2, "north": ["a", "b"]}, {17: [17, 17], 42: ["42"] * 2}):
        with pytest.raises(DataError, match="named by their persons"):
            gather(ids)


def test_rows_that_share_memory_are_refused():
    import pandas as pd

    rows, frame = X.tolist(), pd.DataFrame(X, columns=[*"abc"])
    tensor, mask = torch.from_numpy(X), torch.ones(3).expand(4, 3)
    for first, second in [
        ((X, Y), (X, Y.copy())),
        ((X[:3], Y[:3]), (X[:1:-1], Y[:1:-1])),
        ((X[1][None], Y[:1]), TensorDataset(tensor, torch.tensor(Y))),
        ((list(tensor), Y), (list(X[3:]), Y[3:])),
        ((rows[:2], Y[:2]), (rows[1:], Y[1:])),
        ((frame, Y), (frame.iloc[2:], Y[2:])),
        (({"x": X, "mask": mask}, Y), ({"mask": mask[2:], "x": X[2:]}, Y[2:])),
        [Jittered()] * 2,
    ]:
        with pytest.raises(DataError, match="more than once, at client 'client-0' and"):
            from_clients([first, second], unit="record")
        with pytest.raises(DataError, match="in the test set"):
            from_clients([first], second, unit="record")


def test_distinct_rows_of_one_array_may_share_constants():
    mask, label, flat = np.ones((2, 3)), torch.tensor(1).expand(2), torch.arange(5)
    wide = np.arange(16.0).reshape(4, 4)
    for *clients, test in [
        [(wide[k::2, :2], label) for k in (0, 1)] + [(wide[:2, 2:], label)],
        [(X.T[k : k + 1], [0]) for k in range(3)],
        [({"x": X[k : k + 2], "mask": mask}, label) for k in (0, 2)],
        [(np.broadcast_to(X[0], (2, 3)), label)] * 3,
        [(list(flat.split([0, 2, 0, 3])), Y), ([flat[:0], flat + 1], label)],
    ]:
        from_clients(clients, test)


VALUES = [
    *(lambda: 1, lambda: 0.5, lambda: True, lambda: np.float64(0.5), lambda: np.int32(1)),
    *(lambda: [1, 2], lambda: [1, 2.5], lambda: (1, 2), lambda: (1, 2.5), lambda: (True, False)),
    *(list, lambda: np.ones(2), lambda: np.ones(2, np.int32), lambda: torch.ones(3)),
]
CONTAINERS = [list, tuple, lambda values: {"a": values}, lambda values: (values, list(values))]


def public_facts(holders, test):
    """Each holder has two containers, and records. None is an array of a type that is fixed."""
    clients = []
    for (outer, inner), records in holders:
        inputs, targets = ([record[k]() for record in records] for k in (0, 1))
        inputs = outer(inputs) if outer else np.ones((len(records), 2))
        clients.append((inputs, inner(targets) if inner else np.ones(len(records), int)))
    try:
        data = from_clients(clients, (np.ones((1, 2)), [1]) if test else None)
    except DataError:
        return None
    inputs, targets = data.records.inputs, data.records.targets
    like = (
        form(inputs.like, 1)
        if isinstance(inputs, LazyRecords)
        else (inputs.dtype, targets.shape[1:])
    )
    return like, data.public.input_shape, data.public.task


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.data(), st.booleans())
def test_no_one_record_decides_a_public_fact(data, test):
    any_record = st.tuples(st.sampled_from(VALUES), st.sampled_from([*VALUES[:6], VALUES[0]]))
    usual, odd = data.draw(any_record), data.draw(any_record)
    odd = data.draw(st.sampled_from([usual, (odd[0], usual[1]), (usual[0], odd[1])]))
    kinds = st.tuples(st.sampled_from([*CONTAINERS, None]), st.sampled_from([list, tuple, None]))
    kind = data.draw(kinds)
    others = data.draw(st.lists(st.tuples(st.just(kind) | kinds, st.integers(0, 3)), max_size=1))
    others, own = [(k, [usual] * n) for k, n in others], [usual] * data.draw(st.integers(0, 3))
    sides = [public_facts([(kind, rows), *others], test) for rows in (own, [odd, *own])]
    assert None in sides or sides[0] == sides[1]


@pytest.mark.parametrize(
    ("clients", "cause"),
    [
        ([(X[1:], Y[1:]), ([X[0]], [1])], "list of sequences, but"),
        ([([(1, 2), (1, 2.5)], [0, 1])], "inputs of .* mix integers"),
        ([(X[:2], (0, 0.5))], "targets of .* mix integers"),
        ([(X[:2], [0, np.float64(0.5)])], "targets of .* mix integers"),
        ([((X[0], X[1], X[2]), Y[:3])], "as many parts as targets"),
        ([((X[:, 0], X[:, 1]), Y), (X[:, 1:], Y)], "tuple of inputs .* does not"),
        ([(X[:0], [])], "every client is empty"),
        ([({"x": X}, np.array([0, 1, np.nan, 1]))], "some missing"),
    ],
)
def test_data_whose_form_one_record_could_decide_is_refused(clients, cause):
    with pytest.raises(DataError, match=cause):
        from_clients(clients)


def test_one_row_cannot_turn_a_list_of_ids_into_a_table():
    with pytest.raises(DataError, match="rows with floats"):
        from_clients([([[1, 2, 0], [1, 2.5, 0]], [0, 1])])


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ([7, 8], ["007", "T09"], "may or may not be one person"),
        (["P1", "p1"], ["a", "b"], "may or may not be one person"),
        ([7, 8], ["7.000", "9.0"], "may or may not be one person"),
        ([("A", 7), ("A", 8)], [("a", "007"), ("b", 8)], "may or may not be one person"),
        ([7, 8], [(7,), (9,)], "kinds str and tuple"),
        (["a", "nan"], ["b", "c"], "is missing"),
        (np.float32([2**24, 2**24 + 1]), [0, 1], "too large for their floating"),
    ],
)
def test_ids_that_could_split_or_merge_persons_are_refused(first, second, cause):
    with pytest.raises(DataError, match=cause):
        from_clients([(X[:2], Y[:2], first), (X[2:], Y[2:], second)], unit="person")


@pytest.mark.parametrize("ids", [["P1", "p1", "a", "b"], ["007", "7", "a", "b"], ["", *"abc"]])
def test_an_archive_gets_the_same_checks_of_its_ids(tmp_path, ids):
    np.savez(path := tmp_path / "rows.npz", x=X, y=Y % 2, who=ids)
    config = DataConfig(name="npz", path=path, labels=["0", "1"], person_column="who", clients=2)
    with pytest.raises(DataError, match=r"may or may not be|is missing"):
        load(config, 0, unit="person")


def storing(store, rows, noise=0.0, **held):
    """Its items show nothing of what it stores for them."""

    def read(s, k):
        return s.shifts[k] + noise * torch.rand(3), s.labels[k]

    held |= {"labels": [row % 2 for row in rows], "shifts": [row + noise for row in rows]}
    return Mine(read, len(rows), store=store, **held)


@pytest.mark.parametrize("kind", ["array", "frame", "polars", "lists", "text", "paths", "names"])
def test_a_transform_hides_no_rows_that_two_datasets_store(kind, tmp_path):
    x = np.random.default_rng(0).normal(size=(120, 3))
    for row in range(120):
        (tmp_path / f"{row}.png").touch()
    store = {
        "array": lambda rows: torch.tensor(x[rows]),
        "frame": lambda rows: pd.DataFrame(x).assign(note="a").iloc[rows],
        "polars": lambda rows: pytest.importorskip("polars").DataFrame(x[rows]),
        "lists": lambda rows: x[rows].tolist(),
        "text": lambda rows: [f"this is note {row}" for row in rows],
        "paths": lambda rows: [(tmp_path / f"{row}.png", 0) for row in rows],
        "names": lambda rows: np.array([f"{row}.png" for row in rows]),
    }[kind]

    def part(start, stop, noise=0.0):
        return storing(store(rows := list(range(start, stop))), rows, noise, root=tmp_path)

    from_clients([part(0, 40, 0.1), part(40, 80, 0.2)], Subset(part(0, 120), range(80, 120)))
    for test in part(0, 120), part(45, 120):
        with pytest.raises(DataError, match="also among the private"):
            from_clients([part(0, 40, 0.1), part(40, 80, 0.2)], test)
    overlapping = [part(0, 80, 0.1), part(50, 90, 0.2)]
    for clients in overlapping, [ConcatDataset(overlapping)]:
        with pytest.raises(DataError, match="more than once"):
            from_clients(clients)
    from_clients([ConcatDataset(overlapping)], unit="client")
    if kind == "array":
        with pytest.raises(DataError, match="also among the private"):
            from_clients([part(0, 80, 0.1)], (x[:40].copy(), np.arange(40) % 2))


def test_datasets_may_store_equal_labels_names_and_tables():
    table = np.random.default_rng(0).normal(size=(120, 3))
    names = [f"{row}.png" for row in range(40)]
    for store in np.eye(40), np.linspace(0, 1, 40), names, table, table[:40]:
        *clients, test = (storing(store, range(k, k + 40), 0.1) for k in (0, 41, 82))
        from_clients(clients, test)


def test_a_dataset_may_not_draw_its_person_at_random():
    def drawing(row_of):
        return Mine(lambda _, k: (X[row := row_of(k)], Y[row], row // 2), 4)

    from_clients([drawing(lambda k: k // 2 * 2 + other(k, 1, 2))], unit="person")
    with pytest.raises(DataError, match="another person id"):
        from_clients([drawing(lambda k: other(k, 1, 4))], unit="person")


class Plain:
    def __init__(self, read, count=60):
        self.read, self.count = read, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.read(range(self.count)[row])


class Deferred:
    def __array__(self, dtype=None, copy=None):
        return torch.rand(3).numpy()


class Noisy(list):
    def __getitem__(self, row):
        return torch.rand(3).numpy()


def test_only_a_whole_dataset_may_compute_its_values():
    signals, later = Mine(lambda _, k: X[k] + torch.rand(3).numpy(), 4), [Deferred() for _ in Y]
    columns = signals, Subset(X, range(4)), Plain(X.__getitem__, 4), Noisy(X), later
    for column in *columns, pd.Series(later), [[each] for each in later]:
        for client in (column, Y), ((column, X), Y), ({"x": column}, Y), (X, column):
            with pytest.raises(DataError, match="StackDataset"):
                from_clients([client])
    with pytest.raises(DataError, match="StackDataset"):
        from_clients([(X, Y, Plain(int, 4))], unit="person")
    with pytest.raises(DataError, match="after the read has ended"):
        from_clients([StackDataset(later, Y)])
    from_clients([StackDataset(signals, Y)])
    from_clients([StackDataset(StackDataset(image=signals, age=X), Y)])


@pytest.mark.parametrize("base", [Plain, lambda read: Mine(lambda _, k: read(k), 60)])
@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("form", ["pair", "other keys", "bare"])
def test_an_inner_record_is_given_once_in_any_form(base, masks, form):
    x, y = rows_of(60).tensors
    item, key = {
        "pair": (lambda k: (x[k], y[k]), 0),
        "other keys": (lambda k: {"image": x[k], "target": y[k]}, "image"),
        "bare": (lambda k: x[k], ...),
    }[form]
    inner = base(item)

    def view(start, stop, shift):
        def read(_, k):
            image = inner[start + k][key] + shift
            return image, image * 2 if masks else y[start + k]

        return Mine(read, stop - start)

    from_clients([view(0, 25, 1), view(25, 50, 2)], view(50, 60, 3))
    twice = view(0, 60, 1) + view(0, 60, 2)
    from_clients([twice], unit="client")
    for clients in [twice], [view(0, 31, 1), view(30, 60, 2)], [view(0, 60, k) for k in range(6)]:
        with pytest.raises(DataError, match="more than once"):
            from_clients(clients)
    with pytest.raises(DataError, match="in the test set"):
        from_clients([view(0, 51, 1)], view(50, 60, 2))


class Stream(IterableDataset):
    def __init__(self, data, *shard):
        self.data, self.shard = data, shard or (None,)

    def __iter__(self):
        buffer = []
        for x, y in islice(self.data, *self.shard):
            buffer.append((x + torch.rand(3), y))
            if len(buffer) > 4:
                yield buffer.pop(0)
        yield from buffer


def test_streams_may_not_share_the_records_of_an_inner_dataset():
    inner = rows_of(60)
    from_clients([Stream(inner, k, None, 2) for k in range(2)])
    from_clients([Stream(inner, 30)], Stream(inner, 30, None))
    with pytest.raises(DataError, match="more than once"):
        from_clients([Stream(inner), Stream(inner)])
    for test in inner, Stream(inner):
        with pytest.raises(DataError, match="in the test set"):
            from_clients([Stream(inner)], test)


def test_streams_with_no_length_may_be_chained():
    chain = ChainDataset([Stream(rows_of(30)), Stream(rows_of(30, 1))])
    assert len(from_clients([chain]).records.inputs) == 60 and not repeats([chain])


def test_a_person_id_must_equal_its_copy():
    for ids in [object() for _ in Y], [frozenset([object()]) for _ in Y]:
        with pytest.raises(DataError, match="does not equal its own copy"):
            from_clients([(X, Y, ids)], unit="person")
    data = from_clients({object(): (X, Y, [frozenset([7]) for _ in Y])}, unit="person")
    assert len(data.records.persons) == 2
