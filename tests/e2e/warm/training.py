"""Programs that use the larger parts of torch, on two ranks. See `programs.py`.

Set WARM_PYTHON to run them with another build of torch, such as the one for CUDA.
"""

import os

from tests.e2e.warm.programs import Program

OTHER_PYTHON = os.environ.get("WARM_PYTHON")
TWO_RANKS = "PYTHONUNBUFFERED= torchrun --nproc-per-node 2 main.py 2>errors || cat errors"
GROUP = """
        PROBE
        import torch.distributed as dist
        dist.init_process_group("gloo")
        torch.manual_seed(0)"""

TRAINING = {
    "DTensor": Program(
        GROUP
        + """
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        x = distribute_tensor(torch.rand(4, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
        print("sum", (x + x).full_tensor().sum().item())
        dist.destroy_process_group()
        """,
        TWO_RANKS,
    ),
    "FSDP2": Program(
        GROUP
        + """
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.ones(2, 4) + dist.get_rank()).sum().backward()
            optimizer.step()
        print("sum", model.weight.full_tensor().sum().item())
        dist.destroy_process_group()
        """,
        TWO_RANKS,
    ),
    "torch.compile": Program(
        """
        PROBE
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        compiled, step = torch.compile(model), torch.compile(optimizer.step, backend="eager")
        for _ in range(2):
            compiled(torch.ones(2, 4)).sum().backward()
            step()
        print("sum", model[0].weight.sum().item(), dict(torch._dynamo.utils.counters["stats"]))
        """,
        "python main.py 2>errors || cat errors",  # its log has times
    ),
    "DataLoader workers": Program(
        """
        PROBE
        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return torch.rand(1)
        if __name__ == "__main__":
            for start in ("fork", "spawn", "forkserver"):
                torch.manual_seed(0)
                options = {"num_workers": 1, "multiprocessing_context": start}
                print("sum", sum(torch.utils.data.DataLoader(Noise(), **options)))
        """
    ),
}
TRAINER = Program(
    """
    PROBE
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    samples = [{"input_ids": [n, n + 1], "labels": [n, n + 1]} for n in range(8)]
    options = TrainingArguments("out", use_cpu=True, max_steps=2, report_to="none")
    trainer = Trainer(model, options, train_dataset=samples)
    trainer.callback_handler.callbacks[1:] = []  # they print times
    print("sum", trainer.train().training_loss)
    torch.distributed.destroy_process_group()
    """,
    TWO_RANKS,
)
