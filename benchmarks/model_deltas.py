"""The bytes that `get(base=)` moves for a real model after real AdamW steps: `python -m benchmarks.model_deltas`.

It downloads HuggingFaceTB/SmolLM2-135M-Instruct, trains float32 master weights on the project's own documentation,
and publishes them as bfloat16 after each step.
"""

from pathlib import Path

import torch
import transformers

import tensorferry as ferry
from benchmarks.relays import limit_rate
from benchmarks.suites.deltas import BYTES_PER_SECOND

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATES = (1e-6, 1e-5)
STEP_COUNT = 4
TOKENS_PER_STEP = 64


def measure_steps(server, tokens, learning_rate):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    with (
        limit_rate(server.address, BYTES_PER_SECOND) as slow_address,
        ferry.connect(server.address) as writer,
        ferry.connect(slow_address, token=server.token, transport="tcp") as reader,
    ):

        def publish_weights():
            weights = {key: parameter.detach().bfloat16() for key, parameter in model.named_parameters()}
            writer.put(weights, name="weights")
            return weights, reader.lookup("weights")

        state, base = publish_weights()
        size, count = sum(tensor.nbytes for tensor in state.values()), model.num_parameters()
        for step, batch in enumerate(tokens.view(STEP_COUNT, 1, -1), 1):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            weights, latest = publish_weights()
            changed_count, bytes_before = count_differences(state, weights), reader.bytes_moved
            reader.get(latest, out=state, base=base)
            moved, base = reader.bytes_moved - bytes_before, latest
            assert not count_differences(state, weights)
            yield f"{step} | {changed_count / count:.2%} | {moved / 1e6:.2f} MB | {size / moved:.0f}x"


def count_differences(first, second):
    return sum(int((first[key].view(torch.int16) != second[key].view(torch.int16)).sum()) for key in first)


def main():
    text = (Path(__file__).parent.parent / "docs" / "values.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    print("| learning rate | step | elements changed | bytes moved | reduction |\n|---|---|---|---|---|")
    with ferry.Server() as server:
        for learning_rate in LEARNING_RATES:
            for row in measure_steps(server, tokens[: STEP_COUNT * TOKENS_PER_STEP], learning_rate):
                print(f"| {learning_rate:g} | {row} |", flush=True)


if __name__ == "__main__":
    main()
