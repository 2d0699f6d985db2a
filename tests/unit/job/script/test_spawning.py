"""A script that plain Python runs, and that starts its own ranks."""

import pytest

from tests.support.spawning import BY_FLAG, GPUS, read


@pytest.mark.parametrize(
    ("body", "ranks"),
    [
        ("mp.spawn(work, args=(count,), nprocs=count)", GPUS),
        (BY_FLAG, 3),
        ("mp.spawn(work, args=(16,), nprocs=8)", None),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'\nn = torch.cuda.device_count()\nmp.spawn(work, (n,), n)", None),
        ("if os.path.exists('x'):\n mp.spawn(work, (2,), 2)", None),
        ("def main(rank=None):\n if rank is None:\n  mp.spawn(main, nprocs=2)\nmain()", None),
        ("import house\nmp.spawn(house.work, nprocs=2)", None),
        ("for rank in range(2):\n mp.Process(target=work, args=(rank, 2)).start()", None),
        ("import accelerate\naccelerate.notebook_launcher(tokenize, (0,), num_processes=2)", 2),
        ("import lightning\nlightning.Trainer(devices=2)", 2),
        ("import lightning\nlightning.Fabric()", GPUS),
        ("import lightning\nlightning.Trainer(devices=2, num_nodes=2)", None),
        ("import lightning, hydra\nhydra.utils.instantiate(options)", None),
        ("from ray.train.torch import TorchTrainer\nTorchTrainer(work).fit()", None),
        ("subprocess.run(['torchrun', 'other.py'])", None),
        ("import lightning\nlightning.Trainer(devices=1)", 1),
        ("mp.spawn(tokenize, nprocs=8)", 1),
        ("mp.Process(target=tokenize, args=(0,)).start()", 1),
        ("subprocess.run(['nvidia-smi'])", 1),
    ],
)
def test_the_number_of_ranks(tmp_path, body, ranks):
    assert read(tmp_path, body).nproc_per_node == ranks
