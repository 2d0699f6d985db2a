"""Every launcher that we read. To add one, write its reader beside this file and give it an entry in `LAUNCHERS`.

`options` are the usual ones. A reader adjusts them for one command, as where an endpoint holds the port.
"""

from preflight.facts.job import VISIBLE_DEVICES, Launcher, LauncherOption

# What torch's own `init_process_group` reads, for ranks that no launcher gives an address.
TORCH_VARIABLES = {
    "master_port": LauncherOption("MASTER_PORT"),
    "master_addr": LauncherOption("MASTER_ADDR"),
    "devices": VISIBLE_DEVICES,
}
# torch's agent reads these also behind a command that takes none of its flags.
AGENT_VARIABLES = {
    "local_addr": LauncherOption("PET_LOCAL_ADDR"),
    "is_host": LauncherOption("PET_RDZV_CONF", prefix="is_host="),
}

TORCHRUN = Launcher(
    name="torchrun",
    commands={"torchrun": ""},
    modules={"torch.distributed.run": ""},
    reader="torchrun:read_torchrun",
    package="torch",
    process_names=("pt_elastic", "ft_launcher", "tune run"),  # its agent's own title, and two that run that agent
    rank_variables=("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "LOCAL_RANK"),
    options={
        "nproc_per_node": LauncherOption("--nproc_per_node", joined=True),
        "nnodes": LauncherOption("--nnodes"),
        "master_port": LauncherOption("--master_port", joined=True),
        "master_addr": LauncherOption("--master_addr", joined=True),
        "local_addr": LauncherOption("--local_addr", joined=True),
        "is_host": LauncherOption("--rdzv_conf", joined=True, prefix="is_host="),
        "devices": VISIBLE_DEVICES,
    },
    meets_before_ranks=True,
    variables_are_known=True,
    python_variable="PYTHON_EXEC",
)

TORCH_LAUNCH = TORCHRUN._replace(
    commands={},
    modules={"torch.distributed.launch": ""},
    reader="torchrun:read_torch_launch",
    options={**TORCHRUN.options, "omit_local_rank": LauncherOption("--use-env", switch=True)},
)

DEEPSPEED = Launcher(
    name="deepspeed",
    commands={"deepspeed": "", "ds": ""},
    modules={"deepspeed.launcher.runner": ""},
    reader="deepspeed:read_deepspeed",
    package="deepspeed",
    process_modules=("deepspeed.launcher",),
    rank_variables=("CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE", "LOCAL_RANK"),
    options={
        "nproc_per_node": LauncherOption("--num_gpus"),
        "master_port": LauncherOption("--master_port"),
        "master_addr": LauncherOption("--master_addr", joined=True),
        "devices": LauncherOption("--include", prefix="localhost:"),
        "omit_local_rank": LauncherOption("--no_local_rank", switch=True),
        "hostfile": LauncherOption("--hostfile", replaces=("-H", "--num_nodes", "--force_multi", "--no_ssh")),
    },
    imports_deepspeed=True,
)

ACCELERATE = Launcher(
    name="accelerate",
    commands={"accelerate": "launch", "accelerate-launch": ""},
    modules={"accelerate.commands.launch": "", "accelerate.commands.accelerate_cli": "launch"},
    reader="accelerate:read_accelerate",
    package="accelerate",
    process_modules=("accelerate.commands",),
    options={
        "nproc_per_node": LauncherOption("--num_processes"),
        "nnodes": LauncherOption("--num_machines"),
        "master_port": LauncherOption("--main_process_port"),
        "master_addr": LauncherOption("--main_process_ip"),
        "local_addr": AGENT_VARIABLES["local_addr"],
        "is_host": LauncherOption("--rdzv_conf", joined=True, prefix="is_host="),
        "devices": LauncherOption("--gpu_ids"),
    },
    counts_all_nodes=True,
    sets_rtx40_switches=True,
)

LAUNCHERS = {
    "torchrun": TORCHRUN,
    "torch.distributed.launch": TORCH_LAUNCH,
    "deepspeed": DEEPSPEED,
    "accelerate": ACCELERATE,
}

PLAIN_PYTHON = Launcher(name="python", options=TORCH_VARIABLES, starts_ranks=False)
UNKNOWN = Launcher(name="unknown", options=TORCH_VARIABLES, known=False)
# For a job that has no command, and is described by our own flags.
DESCRIBED = UNKNOWN._replace(
    options={
        "nproc_per_node": LauncherOption("--nproc-per-node"),
        "nnodes": LauncherOption("--nnodes"),
        "master_port": LauncherOption("--master-port"),
        "master_addr": LauncherOption("--master-addr"),
        "devices": VISIBLE_DEVICES,
    },
)
