"""`preflight check --intercept`: runs a shell or batch script in the sandbox, and judges the launches that it makes.

`running.py` starts the script. Inside, `stand_ins.py` answers for the launchers, Slurm and the node, and logs each
launch, with `files.py` noting what the script had done to the launch's files. `judging.py` inspects each one outside.
Every stand-in imports this package, so it holds nothing.
"""
