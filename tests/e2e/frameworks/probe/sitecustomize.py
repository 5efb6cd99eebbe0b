"""Record, inside each rank of an unmodified framework, what every optimizer step was given.

A framework's own log cannot be trusted with this: ranks that train apart may form a world of the
right size, and even get equal gradients, because they all read the same samples.
"""

import hashlib
import json
import os


def digest(tensors):
    return hashlib.sha256(repr([tensor.tolist() for tensor in tensors]).encode()).hexdigest()


def watch(path):
    import torch
    import torch.distributed as dist
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    tokens = []

    def before_forward(module, args):
        if isinstance(module, torch.nn.Embedding):
            tokens.append(args[0])

    def before_step(optimizer, args, kwargs):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None]
        split = [p.grad for p in parameters if getattr(p, "tensor_model_parallel", False)]
        whole = [gradient for gradient in gradients if not any(gradient is s for s in split)]
        record = {
            "rank": dist.get_rank() if dist.is_initialized() else None,
            "world": dist.get_world_size() if dist.is_initialized() else None,
            "node": os.uname().nodename,
            "tokens": digest(tokens),
            "gradients": digest(whole),
            "split_gradients": digest(split),
            "norm": sum(gradient.norm().item() for gradient in gradients),
        }
        tokens.clear()
        with open(path, "a") as file:
            file.write(json.dumps(record) + "\n")

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    register_optimizer_step_pre_hook(before_step)


if "LOCAL_RANK" in os.environ:
    watch(os.path.join(os.environ["PROBE_FOLDER"], f"{os.uname().nodename}-{os.getpid()}"))
