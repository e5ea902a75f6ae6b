"""What transformers computes. `python -m tests.applications.gpt2_oracle` writes the files in tiny_gpt2/."""

from pathlib import Path

import numpy as np
import torch

TINY = Path(__file__).with_name("tiny_gpt2")
TINY_IDS = np.random.RandomState(0).randint(0, 17, (2, 12))
HUB_NAME = "distilbert/distilgpt2"
# "Hello, my name is"
HUB_IDS = np.array([[15496, 11, 616, 1438, 318]])
# The logits of every 97th token are kept.
KEPT = slice(None, None, 97)


@torch.no_grad()
def main():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 17, "n_positions": 12, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_inner": 10}
    config = transformers.GPT2Config(**sizes, layer_norm_epsilon=1e-2, bos_token_id=None, eos_token_id=None)
    tiny = transformers.GPT2LMHeadModel(config).eval()
    for weight in tiny.parameters():
        weight.add_(0.4 * torch.randn_like(weight))
    tiny.save_pretrained(TINY)
    (TINY / "generation_config.json").unlink()
    real, ids = transformers.GPT2LMHeadModel.from_pretrained(HUB_NAME), torch.tensor(HUB_IDS)
    np.savez(
        TINY / "expected.npz",
        tiny_logits=tiny(torch.tensor(TINY_IDS)).logits,
        hub_logits=real(ids).logits[..., KEPT],
        hub_greedy=real.generate(ids, max_new_tokens=10, do_sample=False)[0],
    )


if __name__ == "__main__":
    main()
