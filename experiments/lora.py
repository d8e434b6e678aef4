"""The benchmark's pretrained workload: LoRA on MiniLM, for the intents of Banking77.

Twenty clients hold 500 sentences each. Ten of them take one step a round on about 64 sentences. We
are given sentences padded to 64 tokens, and the peer cuts each batch to its longest sentence.
"""

import csv
import time
from pathlib import Path
from typing import Any

import opacus_loop
import torch
from measuring import round_seconds
from torch import Tensor, nn

from fedstas_dp import Config, load_config

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS, SENTENCES, TOKENS = 20, 10_000, 64
SETTINGS = {"clients_per_round": 10, "training.steps": 1, "training.sample_rate": 0.128}


def _workload(path: Path) -> tuple[nn.Module, list[tuple[dict[str, Tensor], Tensor]]]:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    intents = sorted({row["category"] for row in rows})
    labels = torch.tensor([intents.index(row["category"]) for row in rows])
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        [row["text"] for row in rows],
        padding="max_length",
        truncation=True,
        max_length=TOKENS,
        return_token_type_ids=False,
        return_tensors="pt",
    )
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:SENTENCES]
    clients = [
        ({k: v[own] for k, v in tokens.items()}, labels[own]) for own in order.chunk(CLIENTS)
    ]
    base = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(intents))
    adapters = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    return get_peft_model(base, adapters).train(), clients


def seconds(path: Path, contender: str, rounds: int, device: str) -> tuple[list[float], float]:
    """Seconds of each timed round and, for ours, the seconds before the first round."""
    model, clients = _workload(path)
    config = load_config(Config(rounds=rounds + 2, device=device), SETTINGS)
    if contender in opacus_loop.STYLES:
        data = [torch.utils.data.TensorDataset(*x.values(), y) for x, y in clients]
        return opacus_loop.timed(config, contender, model, data, _logits), 0.0
    began, ends = time.perf_counter(), []
    timed = round_seconds(
        config, model=model, clients=clients, on_round=lambda _: ends.append(time.perf_counter())
    )
    # The first round's own time holds the size reports and sketches, so a later one is taken off.
    return timed, ends[0] - began - min(timed)


def _logits(model: Any, ids: Tensor, mask: Tensor) -> Any:
    longest = int(mask.sum(1).max())
    return model(input_ids=ids[:, :longest], attention_mask=mask[:, :longest]).logits
