import os
from datetime import timedelta

import torch
import torch.distributed as dist


def join_stock_group(kind, **where):
    """Starts the default process group over loopback, and returns this rank's device."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    rank = int(where.get("rank", os.environ.get("RANK")))
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # so that ranks may share a GPU
    device = torch.device(kind)
    if device.type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.cuda.init()  # or a mesh would choose a GPU for each rank
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend, timeout=timedelta(seconds=120), **where)
    return device
