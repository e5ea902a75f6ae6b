"""Tokens a second from distilgpt2: `GPT2.generate` beside `generate` in transformers, both with a cache.

python benchmarks/generate.py
python benchmarks/generate.py --model openai-community/gpt2 --tokens 200

The two take turns in one process, and each is credited with its best run. This downloads the model once.
"""

import argparse
import time

import numpy as np
import torch
import transformers

from kerasish.applications import GPT2

TEXT = "The history of neural networks began with a simple question about how nerve cells compute. "
# Label: (prompts, tokens in each, the sampling settings).
WORKLOADS = {
    "greedy": (1, 16, {}),
    "greedy, long prompt": (1, 512, {}),
    "greedy, batch of 8": (8, 16, {}),
    "top-k 50, top-p 0.9": (1, 16, {"top_k": 50, "top_p": 0.9}),
}


def compare(ours, theirs, prompts, tokens, sampling, repeats, clock):
    """Return each side's best time, and how well the two agree."""
    ids = torch.tensor(prompts, device=ours.device)
    runs = [
        lambda: np.stack(ours.generate(prompts, tokens, temperature=float(bool(sampling)), **sampling)),
        lambda: (
            theirs.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=tokens,
                do_sample=bool(sampling),
                **sampling,
            )
            .cpu()
            .numpy()
        ),
    ]
    best, results = [float("inf")] * 2, [None] * 2
    for _ in range(repeats):
        for side, run in enumerate(runs):
            start = clock()
            results[side] = run()
            best[side] = min(best[side], clock() - start)
    assert results[0].shape == results[1].shape
    same = (results[0] == results[1])[:, -tokens:].mean()
    return best, "drawn at random" if sampling else f"{same:.0%}"


def main(model, tokens, repeats, cpu_time):
    ours = GPT2.from_pretrained(model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model).to(ours.device)
    theirs.generation_config.eos_token_id = None  # Both sides make every token.
    text = np.array(transformers.AutoTokenizer.from_pretrained(model)(TEXT)["input_ids"])
    with torch.no_grad():
        logits = theirs(torch.tensor(text[None], device=ours.device)).logits.cpu().numpy()
    difference = np.abs(ours.predict(text[None], verbose=0) - logits).max()
    print(f"{model} on {ours.device} with {torch.get_num_threads()} threads, {tokens} new tokens.")
    print(f"The logits differ by at most {difference:.1e}.\n")
    print("| Workload | kerasish, tokens/s | transformers, tokens/s | Ratio | Equal tokens |")
    print("|---|---|---|---|---|")
    clock = time.process_time if cpu_time else time.perf_counter
    for label, (rows, length, sampling) in WORKLOADS.items():
        prompts = np.stack([np.resize(np.roll(text, -row), length) for row in range(rows)])
        (mine, peer), same = compare(ours, theirs, prompts, tokens, sampling, repeats, clock)
        made = rows * tokens
        print(
            f"| {label} | {made / mine:.1f} | {made / peer:.1f} | {peer / mine:.2f}x | {same} |", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    main(**vars(parser.parse_args()))
