"""A model's shapes and sizes, from config.json and file headers, never from the weights.

`locate` turns a name into files on this machine, as from_pretrained would under the job's `settings`. `folder` reads
them, through `headers` for one file and `pipeline` for the layout of diffusers. `hub` asks about what is not here.
`weights` counts the parameters, and `shape` builds the layers from the config.
"""
