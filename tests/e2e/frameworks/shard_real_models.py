"""Train Hugging Face architectures under the finest policy, beside an unsharded copy.

Runs in the Trainer's venv. Their forwards tie weights and reach into submodules in ways that no
model written for a test would.
"""

import copy
import json

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel

from sshlaunch.fsdp import by_size, plan

SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "LlamaForCausalLM": {"intermediate_size": 32, "tie_word_embeddings": True},
    "MixtralForCausalLM": {"intermediate_size": 32, "num_key_value_heads": 2},
    "GPT2LMHeadModel": {},
    "BertForMaskedLM": {"intermediate_size": 32},
    "MambaForCausalLM": {},
    "T5ForConditionalGeneration": {"d_kv": 8, "d_ff": 16, "decoder_start_token_id": 0},
}


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for words in batches:
        model(input_ids=words, labels=words).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in model.state_dict().items()
    }


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    batches = torch.randint(3, 64, (2, world_size, 6))
    policy = by_size(1)
    for name, options in MODELS.items():
        architecture = getattr(transformers, name)
        model = architecture(architecture.config_class(**SIZES, **options)).eval()  # no dropout
        units = len(plan(model, policy, world_size=world_size).units)
        fsdp1 = FullyShardedDataParallel(
            copy.deepcopy(model), auto_wrap_policy=policy, device_id="cpu"
        )
        fsdp2 = policy.fully_shard(copy.deepcopy(model))
        expected = train(model, batches)
        for sharded in (fsdp1, fsdp2):
            found = train(sharded, batches[:, rank : rank + 1])
            error = max((found[key] - value).abs().max().item() for key, value in expected.items())
            print(json.dumps({"model": name, "world": world_size, "units": units, "error": error}))
    dist.destroy_process_group()
