"""Reads what installed packages declare from their source, and compares a job with that. Nothing is imported.

    source      finds a definition by its dotted name, through imports and lazy exports
    exports     whether a module has a name at all
    classes     the names that a class takes: dataclass and pydantic fields, or its constructor's parameters
    choices     the closed set of values of one field, or of a registry
    constants   the names that a class or a variable holds
    typed       the values that an annotation allows, for parsers that hold a value to it
    validators  what a pydantic validator does with a value
    instantiated  the components that a torchtune recipe surely builds
    mistakes    compares a `Handover` with those, and words the fix
    trainer     the Trainer's rules across fields
    deepspeed   the sections of DeepSpeed's config
    imported    the names that a script imports
    routes/     the parsers other than transformers': which declarations they use, and what they refuse
    review      all of a job

A reader says only which classes get which settings, in a `Handover`. Whatever is not understood gives None, and so
no finding. The files are large, so they are cut up as text, and only a statement that matters is parsed.
"""
